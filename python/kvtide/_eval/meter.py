"""Measures what a budget does to the answers about one passage."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from kvtide._eval.questions import Question
from kvtide._eval.quiz import Item, Score, follow, item_for, score
from kvtide._eval.search import BACKED_SHARES, SHARES, Row, Work
from kvtide._eval.tally import bootstrap
from kvtide._options import AMPLE, Options
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

Progress = Callable[[str, int], contextlib.AbstractContextManager[Callable[[int], None]]]

# An estimate stops after a first round of questions if their KL is over the tolerance, or if their
# whole interval is under it by a clear factor.
_FIRST_ROUND, _CLEAR_MARGIN = 16, 3


@dataclasses.dataclass(frozen=True)
class Setup:
    """How the caches are made. `store` is what a backed one takes besides `options`."""

    options: Options
    store: Options
    probe: bool
    chunk: int


class BudgetMeter:
    """Call `prepare` once, and then `estimate` and `measure` in any order.

    The reference is a cache with room for everything. It gives the stock cache's answers, and
    unlike the stock cache it forks without a copy and can be shrunk.
    """

    def __init__(
        self, runner: Runner, context: list[int], setup: Setup, tolerance: float, progress: Progress
    ) -> None:
        self._runner, self._context, self._setup = runner, context, setup
        self._tolerance, self._progress = tolerance, progress
        self._items: list[Item] = []
        self._reference: list[torch.Tensor] = []
        self._read_seconds = self._question_seconds = 0.0  # The latest.

    def shares(self, backed: bool) -> list[int]:
        """Those that hold the first and the newest tokens, which every budget must."""
        shares = BACKED_SHARES if backed else SHARES
        for index, share in enumerate(shares):
            try:
                self._new(share, backed)
            except ValueError as error:
                if "need a minimum" not in str(error):
                    raise
            else:
                return list(shares[index:])
        if backed:
            return []
        raise ValueError(
            f"{len(self._context)} tokens are too few to compress, since every cache keeps its "
            "first and newest tokens whole; give a longer text, or raise --tokens"
        )

    def prepare(self, questions: Sequence[Question | Item]) -> None:
        """Reads the passage, and takes the reference's answers."""
        exact = self._exact
        with self._progress("taking the stock answers", 2 * len(questions)) as advance:
            for one in questions:
                if isinstance(one, Item):
                    self._items.append(one)
                else:
                    self._items.append(item_for(self._runner, exact, one, self._setup.chunk))
                advance(1)
            self._reference = follow(self._runner, exact, self._items, advance, decode=False)

    def estimate(self, share: int) -> Row:
        """Shrinks a cache that has read the passage already, which takes no pass of the model."""
        cache = self._exact.fork()
        cache.set_budget(f"{share}%")
        scores = self._ask(cache, slice(_FIRST_ROUND), decode=False)
        so_far = self._row(cache, share, scores)
        if so_far.kl <= self._tolerance < _CLEAR_MARGIN * so_far.kl_high:
            scores += self._ask(cache, slice(_FIRST_ROUND, None), decode=False)
        return self._row(cache, share, scores)

    def measure(self, share: int, backed: bool) -> Row:
        """Reads the passage under the budget, as a user's program would, and asks everything."""
        cache = self._new(share, backed)
        self._read(cache, f"reading at {share}%{' with a backing store' * backed}")
        scratch = cache.stats().scratch_bytes  # Before a batch of questions enlarges it.
        row = self._row(cache, share, self._ask(cache, slice(None), decode=True))
        return dataclasses.replace(row, live=True, scratch_bytes=scratch)

    def seconds_for(self, work: Work) -> float:
        questions = work.quizzes * len(self._items)
        return work.reads * self._read_seconds + questions * self._question_seconds

    def _new(self, share: int, backed: bool) -> TideCache:
        options = self._setup.options | (self._setup.store if backed else Options())
        return TideCache(self._runner.model, f"{share}%", probe=self._setup.probe, **options)

    @functools.cached_property
    def _exact(self) -> TideCache:
        """It has read the passage, with room for everything."""
        cache = self._new(SHARES[-1], backed=False)  # One that began ample would skip the probe.
        cache.set_budget(AMPLE)
        self._read(cache, "reading with room for everything")
        return cache

    def _read(self, cache: TideCache, label: str) -> None:
        start = time.monotonic()
        with self._progress(label, len(self._context)) as advance:
            self._runner.read(cache, self._context, self._setup.chunk, advance)
        self._read_seconds = time.monotonic() - start

    def _ask(self, cache: TideCache, which: slice, *, decode: bool) -> list[Score]:
        if not (items := self._items[which]):
            return []
        start = time.monotonic()
        with self._progress("asking", len(items)) as advance:
            log_probs = follow(self._runner, cache, items, advance, decode=decode)
        self._question_seconds = (time.monotonic() - start) / len(items)
        return list(map(score, log_probs, self._reference[which]))

    def _row(self, cache: TideCache, share: int, scores: Sequence[Score]) -> Row:
        stats, kl = cache.stats(), [one.kl for one in scores]
        resident = stats.backing_bytes if self._setup.store.get("backing") == "memory" else 0
        low, high = bootstrap(kl)
        return Row(
            share=share,
            backed=bool(stats.backing_limit_bytes),
            live=False,
            budget_bytes=stats.budget_bytes,
            index_bytes=stats.index_bytes,
            backing_bytes=stats.backing_bytes,
            memory_bytes=stats.budget_bytes + stats.index_bytes + resident,
            scratch_bytes=stats.scratch_bytes,
            kl=float(np.concatenate(kl).mean()),
            kl_low=low,
            kl_high=high,
            asked=len(scores),
            same=sum(one.same for one in scores),
        )
