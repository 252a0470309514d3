"""A picture, in text, of where a cache keeps each part of its sequence."""

import numpy as np

from kvtide._cache import Cache
from kvtide._core import format_bytes

_TIERS = ("hot", "warm", "cold")
_BARS = " .:-=+*#"
_COLUMNS = 64


def picture(cache: Cache, layers: int) -> str:
    """A row for each tier. The denser a mark, the more heads keep those tokens in that tier."""
    stats = cache.stats()
    if not (tokens := stats.tokens_seen):
        return "The cache is empty."
    counts = np.zeros((len(_TIERS), tokens))
    for layer in range(layers):
        for head in cache.tiers(layer):
            for span in head:
                counts[_TIERS.index(span.tier), span.start : span.end] += 1
    parts = np.array_split(counts, min(_COLUMNS, tokens), axis=1)
    shares = np.stack([part.sum(1) / part.sum() for part in parts], axis=1)
    marks = np.ceil(shares * (len(_BARS) - 1)).astype(int)
    lines = [
        f"{tier:<5}|{''.join(_BARS[mark] for mark in row)}|{total / counts.sum():>5.0%}"
        for tier, row, total in zip(_TIERS, marks, counts.sum(1), strict=True)
    ]
    return "\n".join(
        [
            *lines,
            f'The oldest tokens are on the left. Marks run from "{_BARS[1]}" for a few heads to '
            f'"{_BARS[-1]}" for all.',
            "Hot tokens are exact, warm ones are quantized, and cold ones are deleted.",
            f"{tokens:,} tokens take {format_bytes(stats.used_bytes)}, of a budget of "
            f"{format_bytes(stats.budget_bytes)}.",
        ]
    )
