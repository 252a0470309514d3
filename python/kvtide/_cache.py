"""The cache of one sequence."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from kvtide import _core, _options
from kvtide._notes import own_bytes
from kvtide._options import Layer
from kvtide._pool import Pool, pool_for
from kvtide._reports import KeptRows, Stats, TierSpan


def _fields(kind: type, native: object, **given: Any) -> dict[str, Any]:
    return {field.name: getattr(native, field.name) for field in dataclasses.fields(kind)} | given


class Cache:
    """The keys and values of one sequence, under a byte budget.

    A call that raises has changed nothing: ValueError or TypeError for bad input, and BudgetError
    for what cannot fit. A GPU that is missing, or has failed, raises DeviceError.

    Args:
        layers: A count of equal layers, whose shape is given by the fields of `Layer` as keyword
            arguments (`query_heads`, `kv_heads`, `head_dim`, ...); or a list of `Layer`.
        budget: Bytes, a size such as "64MiB", a share such as "10%" of a 16-bit cache of
            `max_tokens`, or "lossless", which keeps that many tokens hot. "100%" does not.
        **options: `max_tokens`, `policy`, `hot_dtype`, `sink_tokens`, `recent_tokens`, `kv_types`,
            `model_id`, `backing`, `backing_limit`, `profile`, `nvm_noise` and `rewind_tokens`; and
            either a `pool`, or the `device`, `threads` and `kernels` of a new one. See docs/api.md.
    """

    def __init__(self, layers: int | Sequence[Layer], *, budget: str | int, **options: Any) -> None:
        pool = pool_for(options)
        cache_options = _options.translate(layers, budget, options)[0]
        self._hold(pool, _core.Cache.create(cache_options, pool._native), b"")

    @classmethod
    def from_bytes(
        cls,
        snapshot: bytes,
        *,
        model_id: str | None = None,
        layers: Sequence[Layer] = (),
        backing: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "Cache":
        """The cache that `to_bytes` was called on, with its note in `note`.

        `model_id` and `layers`, if given, must be the snapshot's. If the cache had a backing store,
        its exact pages go to `backing`, or else to memory. The options are `pool`, or `device`,
        `threads` and `kernels`. A corrupt snapshot raises SnapshotError.
        """
        return cls._loaded(
            _core.load, snapshot, model_id=model_id, layers=layers, backing=backing, **options
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str], **options: Any) -> "Cache":
        """As `from_bytes`, from a file, which is read in pieces."""
        return cls._loaded(_core.load_file, os.fsencode(path), **options)

    def to_bytes(self, *, note: bytes = b"") -> bytes:
        """A snapshot of the whole cache, with any bytes of the caller's own."""
        return _core.save(self._native, note)

    def save(self, path: str | os.PathLike[str], *, note: bytes = b"") -> None:
        """Writes a snapshot, whole or not at all, and waits until it is on the disk."""
        _core.save_file(self._native, os.fsencode(path), note)

    @property
    def pool(self) -> Pool:
        """The pool that it shares with its forks, and with any caches that were given it."""
        return self._pool

    @property
    def kernels(self) -> str:
        """The kernels in use, such as "avx2"."""
        return self._pool.kernels

    @property
    def device(self) -> str:
        """Where the pages are: "cpu" or "cuda:N"."""
        return self._pool.device

    def attend(
        self, layer: int, q: Any, k: Any, v: Any, *, out: Any = None, stream: int | None = None
    ) -> Any:
        """Attends `q` over the layer's cached tokens and, causally, over `k`; then stores k and v.

        The arrays are NumPy or DLPack, of shape [tokens, heads, dim], in float32, float16 or
        bfloat16. The output is [tokens, query_heads, value_dim]: `out` if that is given, a torch
        tensor if `q` is one, and otherwise a NumPy array.

        On a GPU the work is only put on `stream`, a cudaStream_t: by default torch's current one,
        or else the default stream. A NaN is then reported by a later call, and until `reset`.
        """
        return self._pool.attend(layer, [(self, q, k, v, out)], stream=stream)[0]

    def truncate(self, tokens: int) -> None:
        """Forgets the positions from `tokens` on. What they displaced stays displaced.

        Truncating to `stats().whole_tokens` undoes a step that stopped between layers. A sliding
        layer can go back only `recent_tokens` and `rewind_tokens`; further raises ValueError.
        """
        self._native.truncate(tokens)

    def pin(self, start: int, end: int) -> None:
        """Keeps the positions [start, end) hot from now on; they may lie in the future.

        What is warm in them is promoted, though its lost bits return only from a backing store.
        What is cold stays so.
        """
        self._native.pin(start, end)

    def unpin(self, start: int, end: int) -> None:
        """Lets the policy move every window that the positions [start, end) touch again."""
        self._native.unpin(start, end)

    def set_budget(self, budget: str | int) -> None:
        """Changes the budget. A lower one holds when this returns."""
        self._native.set_budget(_options.size_text("budget", budget))

    def fork(self) -> "Cache":
        """Behaves as a copy with a budget of its own, but shares pages until they change."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _native=self._native.fork())
        return twin

    def reset(self) -> None:
        """Back to the state of a new cache, with no pins. It keeps its budget."""
        self._native.reset()

    def read(self, layer: int) -> list[KeptRows]:
        """For each KV head of the layer, its kept rows, dequantized, with their positions."""
        shape = self._layer(layer)
        heads = (self._native.read(layer, head) for head in range(shape.kv_heads))
        return [
            KeptRows(at, keys.reshape(-1, shape.head_dim), values.reshape(-1, shape.value_dim))
            for at, keys, values in heads
        ]

    def tiers(self, layer: int) -> list[list[TierSpan]]:
        """For each KV head of the layer, spans in order that cover every position seen."""
        return [
            [
                TierSpan(**_fields(TierSpan, s, tier=s.tier.name))
                for s in self._native.tiers(layer, head)
            ]
            for head in range(self._layer(layer).kv_heads)
        ]

    def stats(self) -> Stats:
        """The tokens, bytes and windows of the sequence."""
        return Stats(**_fields(Stats, self._native.stats()))

    def __copy__(self) -> "Cache":
        return self.fork()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        return self.fork()

    @classmethod
    def _loaded(
        cls,
        load: Callable[..., tuple[_core.Cache, bytes]],
        source: bytes,
        /,
        model_id: str | None = None,
        layers: Sequence[Layer] = (),
        backing: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> "Cache":
        pool = pool_for(options)
        _options.pool_options(options)  # Any option that is left is unknown.
        cache = object.__new__(cls)
        shapes, place = _options.native_layers(layers), _options.backing_place(backing)
        cache._hold(pool, *load(source, pool._native, model_id, shapes, place))
        return cache

    def _hold(self, pool: Pool, native: _core.Cache, note: bytes) -> None:
        self.note, self._whole_note = own_bytes(note), note
        self._pool, self._native = pool, native
        self._layers = native.options().layers

    def _layer(self, layer: int) -> _core.LayerOptions:
        _options.check_layer(layer, len(self._layers))
        return self._layers[layer]

    def _attend_batch(self, layer: int, requests: Sequence[tuple[Any, ...]]) -> None:
        """One call for forks of this cache; each request is (cache, q, k, v, output)."""
        self._pool.attend(layer, requests)
