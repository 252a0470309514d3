"""The caches of one worker's requests, each inside the blocks that vLLM gave it."""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvtide import _core, _options
from kvtide._arrays import readable
from kvtide._streams import current_stream

_LEVELS = ("hot_bytes", "warm_bytes", "overhead_bytes", "backing_bytes")
_COUNTS = ("demotions", "promotions", "recalls")


@dataclasses.dataclass
class Rows:
    """A step's batch."""

    indices: list[int]  # Of each row's request, in the model runner's table.
    starts: list[int]  # Of each row's tokens, and then their end.
    lengths: list[int]  # Of each sequence, with those tokens.
    matched: list[tuple[_core.Cache, int, int]] | None = None  # Caches, starts and counts.


@dataclasses.dataclass
class _Request:
    cache: _core.Cache
    blocks: list[int]


class Requests:
    """A block is one extent in each layer's tensor. A cache uses any for any layer."""

    def __init__(
        self,
        layers: Sequence[_options.Layer],
        budget: str,
        options: Mapping[str, Any],
        extent_bytes: int,
        tensors: Callable[[], Sequence[torch.Tensor]],
    ) -> None:
        self._options, pool = _options.translate(layers, budget, options)
        pool.lend(extent_bytes)
        self._pool = _core.Pool.create(pool)
        self._layers = len(layers)
        self._extent_bytes = extent_bytes
        self._tensors = tensors
        self._by_id: dict[str, _Request] = {}
        # The runner's table of request ids. It is empty for batches that vLLM makes up.
        self.ids: Mapping[int, str] = {}
        self._finished_counts = collections.Counter[str]()

    def capacities(self, most_tokens: int) -> tuple[int, ...]:
        """For `Manager.Params`. Raises BudgetError if the policy cannot hold `most_tokens`."""
        cache = _core.Cache.create(self._options, self._pool)

        def blocks(tokens: int) -> int:
            return -(-cache.extents_for(tokens) // self._layers)

        lengths = range(1, most_tokens + 1)
        return tuple(
            bisect.bisect_right(lengths, n, key=blocks) for n in range(1, blocks(most_tokens))
        )

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_id

    def cache(self, request_id: str) -> _core.Cache:
        return self._by_id[request_id].cache

    def start(self, request_id: str, blocks: Sequence[int]) -> None:
        """An empty cache, in place of any that the request had."""
        self.release(request_id)
        request = _Request(_core.Cache.create(self._options, self._pool), [])
        self._by_id[request_id] = request
        self.grow(request_id, blocks)

    def grow(self, request_id: str, blocks: Sequence[int]) -> None:
        """Blocks that the request already has are passed over."""
        request = self._by_id[request_id]
        held = set(request.blocks)
        added = [block for block in blocks if block not in held]
        extents = []
        for tensor in self._tensors():
            stride = tensor.stride(0) * tensor.element_size()
            if not tensor[0].is_contiguous() or tensor[0].nbytes < self._extent_bytes:
                raise RuntimeError("vLLM's blocks are not contiguous; leave its KV layout unset")
            extents += [tensor.data_ptr() + block * stride for block in added]
        request.cache.add_extents(extents)
        request.blocks += added

    def release(self, request_id: str) -> None:
        if (request := self._by_id.pop(request_id, None)) is None:
            return
        stats = request.cache.stats()
        self._finished_counts.update({name: getattr(stats, name) for name in _COUNTS})

    def attend(self, layer: int, rows: Rows, *arrays: torch.Tensor) -> None:
        """`arrays` are the whole batch's queries, keys, values and output."""
        if rows.matched is None:
            rows.matched = self._match(rows)
        self._pool.attend_packed(
            layer, rows.matched, *map(readable, arrays), current_stream(arrays[0])
        )

    def stats(self) -> dict[str, int]:
        """The bytes of the live requests, and the moves of all so far."""
        totals = collections.Counter(dict.fromkeys(_LEVELS + _COUNTS, 0))
        totals.update(self._finished_counts)
        for request in self._by_id.values():
            stats = request.cache.stats()
            totals.update({name: getattr(stats, name) for name in _LEVELS + _COUNTS})
        return {"caches": len(self), **totals}

    def __len__(self) -> int:
        return len(self._by_id)

    def _match(self, rows: Rows) -> list[tuple[_core.Cache, int, int]]:
        matched = []
        for row, index in enumerate(rows.indices):
            start, count = rows.starts[row], rows.starts[row + 1] - rows.starts[row]
            if index not in self.ids or count == 0:
                continue
            cache = self.cache(self.ids[index])
            if cache.tokens_seen() != rows.lengths[row] - count:
                raise RuntimeError(
                    f"vLLM continues a request at token {rows.lengths[row] - count}, but its "
                    f"cache has {cache.tokens_seen()}"
                )
            matched.append((cache, start, count))
        return matched
