import enum
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

class BudgetError(MemoryError): ...

class DType(enum.Enum):
    f16 = 0
    bf16 = 1
    f32 = 2

class Tier(enum.Enum):
    hot = 0
    warm = 1
    cold = 2

class LayerOptions:
    kv_heads: int
    head_dim: int
    value_dim: int

class CacheOptions:
    layers: list[LayerOptions]

class PoolOptions: ...
class CacheStats: ...

class TierSpan:
    start: int
    end: int
    tier: Tier
    key_type: str
    value_type: str
    score: float

class Pool:
    @staticmethod
    def create(options: PoolOptions, /) -> Pool: ...
    def attend(self, layer: int, batch: Sequence[tuple[Cache, Any, Any, Any, Any]], /) -> None: ...
    def kernels(self) -> str: ...

class Cache:
    @staticmethod
    def create(options: CacheOptions, pool: Pool, /) -> Cache: ...
    def truncate(self, tokens: int, /) -> None: ...
    def pin(self, start: int, end: int, /) -> None: ...
    def fork(self) -> Cache: ...
    def reset(self) -> None: ...
    def read(
        self, layer: int, head: int, /
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]: ...
    def tiers(self, layer: int, head: int, /) -> list[TierSpan]: ...
    def stats(self) -> CacheStats: ...
    def tokens_seen(self) -> int: ...
    def options(self) -> CacheOptions: ...

def format_bytes(size: int, /) -> str: ...
