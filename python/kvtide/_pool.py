"""The memory and threads that several caches share."""

from collections.abc import Sequence
from typing import Any, Protocol

from kvtide import _core, _options
from kvtide._arrays import output_for, readable
from kvtide._streams import ArraysInUse, current_stream, in_turn_with_torch, ready_on


class _Member(Protocol):
    """What a pool needs of a `kvtide.Cache`."""

    _native: _core.Cache

    def _layer(self, layer: int) -> _core.LayerOptions: ...


class Pool:
    """The memory, threads and kernels of several caches, which it can attend as one batch.

        pool = kvtide.Pool(threads=4)
        caches = [kvtide.Cache(layers, budget="64MiB", pool=pool) for _ in range(8)]

    Steps of different caches may run at once, on different threads.

    Args:
        max_bytes: The most that the pages of all its caches may take, as bytes or a size such as
            "8GiB". A call that finds no room raises BudgetError. By default there is no limit.
        **options: `device`, `threads` and `kernels`, as for `kvtide.Cache`.
    """

    def __init__(self, *, max_bytes: str | int | None = None, **options: Any) -> None:
        self._native = _core.Pool.create(_options.pool_options(options, max_bytes))
        self._device = self._native.device()
        self._in_use = ArraysInUse()  # It goes after the pool, which first waits for its work.

    @property
    def device(self) -> str:
        """Where the pages are: "cpu" or "cuda:N"."""
        return self._device

    @property
    def kernels(self) -> str:
        """The kernels in use, such as "avx2"."""
        return self._native.kernels()

    @property
    def held_bytes(self) -> int:
        """The memory that its caches hold now. What forks share counts once."""
        return self._native.held_bytes()

    def attend(
        self,
        layer: int,
        requests: Sequence[tuple[Any, ...]],
        *,
        stream: int | None = None,
        return_exceptions: bool = False,
    ) -> list[Any]:
        """Does `Cache.attend` for a batch, and gives the outputs in order.

        A request is `(cache, q, k, v)` or `(cache, q, k, v, out)`, and may have any number of
        tokens. One that fails leaves its cache as it was, and the others still run. The first
        failure is then raised; with `return_exceptions`, each takes the place of its output.
        An argument that is no array of three axes and a known type is raised before any runs.
        """
        batch = [self._request(layer, request) for request in requests]
        outputs = [request[-1] for request in batch]
        if self._device == "cpu" or not batch:
            failures = self._native.attend(layer, batch, stream or 0)
        else:
            failures = self._attend_on_gpu(layer, batch, stream)
        for index, failure in failures:
            try:
                failure.raise_error()
            except (ValueError, MemoryError, RuntimeError) as error:
                if not return_exceptions:
                    raise
                outputs[index] = error
        return outputs

    def _attend_on_gpu(
        self, layer: int, batch: list[tuple[Any, ...]], stream: int | None
    ) -> list[tuple[int, _core.Failure]]:
        arrays = [array for request in batch for array in request[1:]]
        stream = current_stream(arrays[0]) if stream is None else stream
        ready = [(cache, *(ready_on(stream, x) for x in own)) for cache, *own in batch]
        with in_turn_with_torch(stream, arrays):
            failures = self._native.attend(layer, ready, stream)
        self._in_use.hold(self._native, arrays)
        return failures

    def _request(self, layer: int, request: tuple[Any, ...]) -> tuple[Any, ...]:
        if not (
            isinstance(request, tuple | list)
            and len(request) in (4, 5)
            and isinstance(getattr(request[0], "_native", None), _core.Cache)
        ):
            raise TypeError("a request must be (cache, q, k, v) or (cache, q, k, v, out)")
        cache: _Member = request[0]
        q, k, v, out = (*request[1:], None)[:4]
        value_dim = cache._layer(layer).value_dim
        out = output_for(q, value_dim, self._device) if out is None else out
        return cache._native, readable(q), readable(k), readable(v), out


def pool_for(options: dict[str, Any]) -> Pool:
    """Takes `pool`, or the options for a new one, out of `options`."""
    own = {name: options.pop(name, None) for name in _options.POOL_OPTIONS}
    pool = options.pop("pool", None)
    if pool is None:
        return Pool(**own)
    if not isinstance(pool, Pool):
        raise TypeError(f"pool is {pool!r}, but must be a kvtide.Pool")
    if given := [name for name, value in own.items() if value is not None]:
        raise TypeError(f"with a pool, {given[0]} is the pool's; give it to kvtide.Pool")
    return pool
