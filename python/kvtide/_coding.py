"""What the fixed formats do to rows, as the cache itself tells it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtide._cache import Cache
from kvtide._options import AMPLE, Layer

WINDOW = 32
Floats = NDArray[np.float32]


class Coded(NamedTuple):
    keys: Floats
    values: Floats
    bytes: int  # Of the pages.


def round_trip(keys: Floats, values: Floats, kv_type: str) -> Coded:
    """Codes and decodes whole windows of [tokens, heads, dim] rows."""
    _, heads, dim = keys.shape
    cache = Cache(
        [Layer(heads, heads, dim, values.shape[2])],
        budget=AMPLE,
        policy="fixed",
        kv_types=kv_type,
        hot_dtype="f32",
        sink_tokens=0,
        recent_tokens=0,
    )
    cache.attend(0, keys, keys, values)
    kept = cache.read(0)
    return Coded(
        np.stack([head.keys for head in kept], 1),
        np.stack([head.values for head in kept], 1),
        sum(span.bytes for head in cache.tiers(0) for span in head),
    )


def token_bytes(kv_type: str, head_dim: int, value_dim: int) -> float:
    """For one KV head, scales included."""
    keys, values = (np.zeros((WINDOW, 1, dim), np.float32) for dim in (head_dim, value_dim))
    return round_trip(keys, values, kv_type).bytes / WINDOW
