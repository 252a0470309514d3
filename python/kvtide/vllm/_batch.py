"""The step in progress, as the attention layers see it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from kvtide._options import Layer
from kvtide.vllm._caches import Caches


@dataclasses.dataclass
class Rows:
    """Where each request of a batch lies in the step's arrays."""

    starts: list[int]  # Of each one's tokens, and then their end.
    lengths: list[int]  # Of each sequence, with those tokens.


class Batch:
    """The requests of the step in progress. It has none while vLLM warms up or captures."""

    def __init__(self, caches: Caches, layers: Sequence[Layer]) -> None:
        self._caches = caches
        self._sources = [layer.shares_layer for layer in layers]
        self._shared: dict[int, tuple[Any, Any]] = {}  # The step's keys and values, by layer.
        self._requests: Sequence[str] = ()
        self.layers_attended = 0

    def begin(self, requests: Sequence[str]) -> None:
        self._requests, self.layers_attended = requests, 0

    def end(self) -> None:
        self._requests, self._shared = (), {}

    def attend(
        self, layer: int, rows: Rows, queries: Any, keys: Any, values: Any, output: Any
    ) -> None:
        """The arrays are tensors. A layer that shares another's keys and values needs none."""
        if not self._requests:
            return
        if self.layers_attended == 0:
            for row, request in enumerate(self._requests):
                start, count = rows.starts[row], rows.starts[row + 1] - rows.starts[row]
                self._caches.match(request, rows.lengths[row] - count, start, count)
        self.layers_attended += 1
        if (source := self._sources[layer]) is not None:
            keys, values = self._shared[source]
        elif layer in self._sources:
            # A graph takes their memory for other things once this layer has run.
            self._shared[layer] = keys.clone(), values.clone()
        self._caches.attend(layer, queries, keys, values, output)
