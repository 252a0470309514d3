"""What a decode step reads: the weights once, and each sequence's keys and values once."""

import dataclasses
from collections.abc import Sequence

from kvtide._options import Layer


@dataclasses.dataclass(frozen=True)
class Traffic:
    """`token_bytes` is for each layer."""

    layers: Sequence[Layer]
    token_bytes: Sequence[float]
    weight_bytes: int

    def kv_bytes(self, tokens: int) -> int:
        lengths = (min(tokens, layer.sliding_window or tokens) for layer in self.layers)
        return round(sum(n * size for n, size in zip(lengths, self.token_bytes, strict=True)))

    def share(self, tokens: int, batch: int = 1) -> float:
        kv = batch * self.kv_bytes(tokens)
        return kv / (kv + self.weight_bytes)

    def speedup(self, tokens: int, batch: int, kept_bytes: int = 0) -> float:
        """If each sequence kept only so much; by default the ceiling."""
        dense = self.weight_bytes + batch * self.kv_bytes(tokens)
        return dense / (self.weight_bytes + batch * kept_bytes)


def recommend(traffic: Traffic, tokens: int, batch: int, kept_bytes: int) -> str:
    share, gain = traffic.share(tokens, batch), traffic.speedup(tokens, batch, kept_bytes)
    where = f"At {tokens:,} tokens and batch {batch}, KV is {share:.1%} of decode traffic"
    if kept_bytes >= traffic.kv_bytes(tokens):
        return f"{where}, and this configuration is no smaller: it will save nothing."
    if gain < 1.1:
        return (
            f"{where}: this will save memory but no time. If memory is not short, keep the 16-bit "
            "cache; if it is, q8_0/f16 is the cautious first step."
        )
    return (
        f"{where}: this will save memory, and decoding may be up to {gain:.2f} times as fast. "
        "Measure the cost in quality with kvtide eval."
    )
