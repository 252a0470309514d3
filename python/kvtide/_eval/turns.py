"""Takes two caches through a growing conversation, side by side."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtide._eval.passages import Passage
from kvtide._eval.study import Arm
from kvtide._eval.tally import divergence
from kvtide._eval.trial import Schedule, recall
from kvtide.hf._runner import Runner

TIE = "tie"
_RESAMPLES = 2000
# Smaller differences are ties, however steady: in nats, and as a share of the time.
_KL_FLOOR, _TIME_FLOOR = 1e-5, 0.03


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each list has the first arm's figure, then the second's. A verdict is "a", "b" or "tie"."""

    tokens: int
    used_bytes: list[int]
    kl: list[float]
    decode_ms: list[float]
    better: str
    faster: str


@dataclasses.dataclass(frozen=True)
class Conversation:
    turns: list[Comparison]
    overall: Comparison
    facts_recalled: list[int]
    facts_asked: int


def lower(samples: NDArray[np.float64], floor: float) -> str:
    """The column of [pairs, 2] with the lower mean, by a seeded 99% paired bootstrap."""
    gaps = samples[:, 0] - samples[:, 1]
    draws = np.random.default_rng(0).integers(len(gaps), size=(_RESAMPLES, len(gaps)))
    low, high = np.quantile(gaps[draws].mean(1), [0.005, 0.995])
    if low <= 0 <= high or abs(gaps.mean()) <= floor:
        return TIE
    return "a" if high < 0 else "b"


def _compare(arms: Sequence[Arm], steps: NDArray[np.float64]) -> Comparison:
    """`steps` is [steps, 2, arms]: KL, and milliseconds."""
    kl, ms = steps[:, 0], steps[:, 1]
    stats = [arm.cache.stats() for arm in arms]
    return Comparison(
        stats[0].tokens_seen,
        [one.used_bytes for one in stats],
        kl.mean(0).tolist(),
        ms.mean(0).tolist(),
        lower(kl, _KL_FLOOR),
        lower(ms, _TIME_FLOOR * ms.mean()),
    )


def _timed(runner: Runner, cache: Any, token: int) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    logits = runner.step(cache, [token]).cpu()
    return logits, 1e3 * (time.perf_counter() - start)


def _reply(
    runner: Runner, stock: Any, arms: Sequence[Arm], tokens: Sequence[int]
) -> NDArray[np.float64]:
    reference = runner.logits(stock, tokens, len(tokens), len(tokens)).cpu().log_softmax(-1)
    steps = np.zeros((len(tokens), 2, len(arms)))
    for i, token in enumerate(tokens):
        for side in (i % 2, 1 - i % 2):  # Neither always goes first.
            logits, ms = _timed(runner, arms[side].cache, token)
            steps[i, :, side] = float(divergence(logits[0].log_softmax(-1), reference[i])), ms
    return steps


def converse(
    runner: Runner,
    arms: Sequence[Arm],
    passage: Passage,
    turns: int,
    schedule: Schedule,
    advance: Callable[[int], None],
) -> Conversation:
    """Each turn reads its part of the passage, and decodes the last `scored` tokens singly."""
    stock = runner.stock_cache()
    rows, replies = [], []
    for part in np.array_split(passage.context, turns):
        message, reply = part[: -schedule.scored].tolist(), part[-schedule.scored :].tolist()
        for cache in (stock, *(arm.cache for arm in arms)):
            runner.read(cache, message, schedule.chunk, lambda _: None)
        replies.append(_reply(runner, stock, arms, reply))
        rows.append(_compare(arms, replies[-1]))
        advance(1)
    overall = _compare(arms, np.concatenate(replies))
    recalled = [sum(recall(runner, arm.cache, passage, schedule.step)) for arm in arms]
    return Conversation(rows, overall, recalled, len(passage.answers))
