"""Compares cache configurations with the stock cache, over several passages."""

import dataclasses
from collections.abc import Callable, Sequence

from kvtide._eval.passages import Passage
from kvtide._eval.tally import Result, Tally
from kvtide._eval.trial import Schedule, play
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner


@dataclasses.dataclass(frozen=True)
class Arm:
    """A configuration under test: an empty cache, and what to call it."""

    policy: str
    budget: str
    cache: TideCache


def compare(
    runner: Runner,
    arms: Sequence[Arm],
    passages: Sequence[Passage],
    schedule: Schedule,
    advance: Callable[[int], None],
    report: Callable[[int, Result], None] = lambda number, result: None,
) -> list[Result]:
    """The stock cache's result, then each arm's.

    As an arm ends a passage, `report` gets the number of passages and the arm's result over those.
    """
    stock = Tally("stock", "")
    tallies = [Tally(arm.policy, arm.budget, arm.cache.stats().budget_bytes) for arm in arms]
    for number, passage in enumerate(passages, 1):
        reference = play(runner, runner.stock_cache(), passage, schedule, None, advance)
        stock.add(reference, reference)
        for arm, tally in zip(arms, tallies, strict=True):
            tally.add(play(runner, arm.cache, passage, schedule, reference, advance), reference)
            arm.cache.reset()
            report(number, tally.result())
    return [tally.result() for tally in (stock, *tallies)]
