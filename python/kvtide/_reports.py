"""What a cache tells about itself."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Stats(Mapping[str, int]):
    """The counters of one sequence, as attributes or as a mapping.

    Windows are counted for each layer and KV head. `used_bytes` is the sum of the hot, warm and
    overhead bytes. `scratch_bytes`, `backing_bytes` and `index_bytes` are outside the budget.
    `tokens_seen` is the length of the longest layer, and `whole_tokens` of the shortest: they
    differ between steps only if one has stopped half way. No token from `sealed_tokens` on has
    lost a bit. The budget keeps at least `lossless_tokens` hot; a longer sequence may lose bits.
    """

    tokens_seen: int
    sealed_tokens: int
    budget_bytes: int
    used_bytes: int
    peak_bytes: int
    hot_bytes: int
    warm_bytes: int
    overhead_bytes: int
    scratch_bytes: int
    hot_windows: int
    warm_windows: int
    cold_windows: int
    demotions: int
    promotions: int
    promoted_bytes: int
    backing_bytes: int
    backing_limit_bytes: int
    recalls: int
    backing_read_bytes: int
    backing_faults: int
    whole_tokens: int = 0
    indexed_windows: int = 0
    index_bytes: int = 0
    index_limit_bytes: int = 0
    lossless_tokens: int = 0

    def __getitem__(self, name: str) -> int:
        value: int = vars(self)[name]
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))


@dataclasses.dataclass(frozen=True)
class TierSpan:
    """The positions [start, end) of a KV head: its sinks, a living window, or deleted windows.

    Attributes:
        tier: "hot", "warm" or "cold".
        key_type: The keys' format; empty if cold. Likewise `value_type`, which is "mean" for a
            window that is only in the backing store and its index.
        score: The attention that a living window has drawn, over all queries so far and the query
            heads of its group.
        bytes: The size of its pages.
        backed: Whether the backing store has its exact page.
        recalls: The steps in which that page was read back and attended.
    """

    start: int
    end: int
    tier: str
    key_type: str
    value_type: str
    score: float
    bytes: int
    backed: bool
    recalls: int


class KeptRows(NamedTuple):
    """The kept tokens of one KV head, dequantized."""

    positions: NDArray[np.int64]  # [rows], ascending
    keys: NDArray[np.float32]  # [rows, head_dim]
    values: NDArray[np.float32]  # [rows, value_dim]
