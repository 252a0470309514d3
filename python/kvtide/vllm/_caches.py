"""One worker's caches: those of its running requests, and the checkpoints, in one pool."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeVar

from kvtide import _core
from kvtide._arrays import readable
from kvtide._streams import current_stream
from kvtide.vllm._messages import Drop, Failure, Fault, Keep, Order, Park, Release, Report, Start
from kvtide.vllm._uploads import Uploads

MOST_CHECKPOINTS = 1024  # Each has tables on the host.
_BYTES = ("hot_bytes", "warm_bytes", "overhead_bytes")
_MOVES = ("demotions", "promotions", "recalls")
COUNTS = (*_MOVES, "evictions", "parks", "resumes", "restarts", "failures")
_Result = TypeVar("_Result")


@dataclasses.dataclass
class _Running:
    cache: _core.Cache
    inherited: collections.Counter[str]  # The moves that it started with.
    kin: set[int]  # The checkpoints with which it shares pages.
    outdated: bool = False  # The weights have changed since.


def _moves(cache: _core.Cache) -> collections.Counter[str]:
    stats = cache.stats()
    return collections.Counter({name: getattr(stats, name) for name in _MOVES})


class Caches:
    """Whatever finds no room drops checkpoints, the least recently used first, until it does."""

    def __init__(
        self,
        options: _core.CacheOptions,
        pool: _core.Pool,
        *,
        rank: int = 0,
        backing_limit: int = 0,
        uploads: Uploads | None = None,
    ) -> None:
        self._options = options
        self._pool = pool
        self._rank = rank
        self._backing_limit = backing_limit
        self._uploads = uploads
        self._running: dict[str, _Running] = {}  # The oldest first.
        self._checkpoints = collections.OrderedDict[int, _core.Cache]()
        self._rows: dict[str, tuple[_core.Cache, int, int]] = {}  # With starts and counts.
        self._report = Report()
        self._counts = collections.Counter(dict.fromkeys(COUNTS, 0))
        pool.limit_backing(backing_limit)

    def __len__(self) -> int:
        return len(self._running)

    def obey(self, orders: Sequence[Order]) -> None:
        """Begins a step."""
        self._rows = {}
        if self._uploads is not None:
            ended = self._uploads.take_ended()
            self._report.parked += ended
            self._counts["parks"] += sum(stored for _, stored in ended)
        for order in orders:
            match order:
                case Start(checkpoint=int(wanted)) if wanted in self._checkpoints:
                    self._checkpoints.move_to_end(wanted)  # No earlier order is to evict it.
        for order in orders:
            match order:
                case Start():
                    self._start(order)
                case Keep():
                    self._keep(order)
                case Park():
                    self._park(order)
                case Release(request):
                    self._release(request)
                case Drop(checkpoint):
                    self._drop(checkpoint)
        while len(self._checkpoints) > MOST_CHECKPOINTS:
            self._evict()
        # A full backing store fails no step, so room in it is made beforehand.
        while self._running and self._pool.backing_bytes() > 0.75 * self._backing_limit:
            if not self._evict({number for one in self._running.values() for number in one.kin}):
                break

    def match(self, request: str, position: int, start: int, count: int) -> None:
        """Says that a request's tokens from `position` on are these rows of the step's arrays."""
        running = self._running.get(request)
        if running is None or (seen := running.cache.tokens_seen()) < position:
            self._fail(request, LookupError("its cache is gone"), Fault.STALE)
            return
        try:
            if seen > position:  # Drafts were rejected.
                self._with_room(lambda: running.cache.truncate(position))
        except (ValueError, MemoryError) as error:
            self._fail(request, error, Fault.FATAL)
        else:
            self._rows[request] = running.cache, start, count

    def attend(self, layer: int, *arrays: Any) -> None:
        """`arrays` are the whole batch's queries, keys, values and output."""
        arguments = (*map(readable, arrays), current_stream(arrays[0]))
        failures = self._pool.attend_packed(layer, list(self._rows.values()), *arguments)
        if not failures:
            return

        def attend_alone(request: str) -> None:
            for _, failure in self._pool.attend_packed(layer, [self._rows[request]], *arguments):
                failure.raise_error()

        requests = list(self._rows)
        failed = {requests[row] for row, _ in failures}
        # The newest first, so that one that must go leaves its room to older ones.
        for request in [name for name in reversed(self._running) if name in failed]:
            try:
                self._with_room(functools.partial(attend_alone, request))
            except (ValueError, MemoryError) as error:
                self._fail(request, error, Fault.FATAL)

    def change_weights(self, options: _core.CacheOptions) -> None:
        """Nothing that the old weights have touched will be reused. `options` name the new."""
        for checkpoint in list(self._checkpoints):
            self._drop(checkpoint)
        for running in self._running.values():
            running.outdated = True
        self._options = options
        self._report.new_weights = True

    def clear(self) -> None:
        """Gives up all the memory. Requests then read their tokens again."""
        for request in list(self._running):
            self._release(request)
        while self._evict():
            pass

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return None if report == self._report else report

    def stats(self) -> dict[str, int]:
        """The bytes of each tier are the running requests'. COUNTS are of all so far."""
        tiers, counts = dict.fromkeys(_BYTES, 0), self._counts.copy()
        for running in self._running.values():
            stats = running.cache.stats()
            tiers = {name: tiers[name] + getattr(stats, name) for name in _BYTES}
            counts.update({name: getattr(stats, name) - running.inherited[name] for name in _MOVES})
        return {
            "caches": len(self._running),
            **tiers,
            "checkpoints": len(self._checkpoints),
            "held_bytes": self._pool.held_bytes(),
            "backing_bytes": self._pool.backing_bytes(),
            **counts,
        }

    def _start(self, order: Start) -> None:
        self._release(order.request)
        try:
            if order.checkpoint is not None:
                cache = self._derive(order.checkpoint, order.tokens)
            else:
                cache = _core.Cache.create(self._options, self._pool)
            if (snapshots := order.snapshots) is not None:
                self._with_room(lambda: _core.restore(cache, snapshots[self._rank]))
                self._with_room(lambda: cache.truncate(order.tokens))
                self._counts["resumes"] += 1
        except (ValueError, MemoryError) as error:
            if order.checkpoint is not None:
                self._drop(order.checkpoint)
                self._report.dropped.append(order.checkpoint)
            self._fail(order.request, error, Fault.STALE if order.tokens else Fault.FATAL)
        else:
            kin = set() if order.checkpoint is None else {order.checkpoint}
            self._running[order.request] = _Running(cache, _moves(cache), kin)

    def _derive(self, checkpoint: int, tokens: int) -> _core.Cache:
        if (source := self._checkpoints.get(checkpoint)) is None:
            raise ValueError("its checkpoint has been dropped")
        self._checkpoints.move_to_end(checkpoint)
        try:
            cache = self._with_room(source.fork, spared={checkpoint})
        except MemoryError:  # With no room for both, the request takes the checkpoint itself.
            cache = self._take(checkpoint)
            self._report.dropped.append(checkpoint)
        self._with_room(lambda: cache.truncate(tokens))
        return cache

    def _keep(self, order: Keep) -> None:
        running = self._running.get(order.request)
        try:
            if running is None or running.outdated:
                raise ValueError("there is nothing to keep")
            if order.ends:
                cache = self._retire(order.request)
            else:
                cache = self._with_room(running.cache.fork)
                running.kin.add(order.checkpoint)
            self._with_room(lambda: cache.truncate(order.tokens))
        except (ValueError, MemoryError):
            self._report.dropped.append(order.checkpoint)
            if order.ends:
                self._release(order.request)
        else:
            self._checkpoints[order.checkpoint] = cache

    def _park(self, order: Park) -> None:
        if self._uploads is not None and order.checkpoint in self._checkpoints:
            self._uploads.begin(order, self._checkpoints[order.checkpoint])
        else:
            self._report.parked.append((order.checkpoint, False))

    def _retire(self, request: str) -> _core.Cache:
        running = self._running.pop(request)
        self._counts.update(_moves(running.cache) - running.inherited)
        return running.cache

    def _release(self, request: str) -> None:
        self._rows.pop(request, None)
        if request in self._running:
            self._retire(request).reset()  # At once, whatever still refers to it.

    def _take(self, checkpoint: int) -> _core.Cache:
        if self._uploads is not None:
            self._uploads.let_go(checkpoint)
        return self._checkpoints.pop(checkpoint)

    def _drop(self, checkpoint: int) -> None:
        if checkpoint in self._checkpoints:
            self._take(checkpoint).reset()

    def _evict(self, spared: Container[int] = ()) -> bool:
        """Tells whether there was a checkpoint to drop."""
        oldest = next((number for number in self._checkpoints if number not in spared), None)
        if oldest is None:
            return False
        self._drop(oldest)
        self._report.dropped.append(oldest)
        self._counts["evictions"] += 1
        return True

    def _with_room(self, work: Callable[[], _Result], spared: Container[int] = ()) -> _Result:
        while True:
            try:
                return work()
            except _core.BudgetError:
                if not self._evict(spared):
                    raise

    def _fail(self, request: str, error: Exception, fault: Fault) -> None:
        """`fault` holds unless other requests have taken the room."""
        self._release(request)
        if any(failure.request == request for failure in self._report.failures):
            return
        if isinstance(error, MemoryError) and self._running:
            fault = Fault.CROWDED
        self._counts["failures" if fault is Fault.FATAL else "restarts"] += 1
        self._report.failures.append(Failure(request, fault, str(error)))
