"""Plays one passage through one cache, by teacher forcing."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from kvtide._eval.answers import Answer, ask, ask_stock
from kvtide._eval.passages import Passage
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner, stock_bytes

_QUESTION_WORK = 64


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How a passage is fed: in `chunk`s, then its last `scored` tokens and questions in `step`s."""

    chunk: int
    scored: int
    step: int
    free_tokens: int


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one cache made of one passage.

    Attributes:
        log_probs: [scored, vocabulary].
        recalled: For each fact, whether every token of its code was the model's first choice.
        free_run: The greedy continuation of the context, as far as it agrees with the reference.
        peak_bytes: Everything that the cache held; for the stock cache, its context at 16 bits.
        backing_bytes: In its backing store, at the end of the context. Likewise `index_bytes`.
        recalls: Over the scored tokens. Likewise `read_bytes`, from the backing store.
    """

    log_probs: torch.Tensor
    recalled: list[bool]
    free_run: list[int]
    peak_bytes: int
    backing_bytes: int = 0
    recalls: int = 0
    read_bytes: int = 0
    index_bytes: int = 0
    answers: list[Answer] = dataclasses.field(default_factory=list)


def _stats(cache: Any) -> Counter[str]:
    """All zero for a stock cache."""
    return Counter(cache.stats() if isinstance(cache, TideCache) else {})


def recall(runner: Runner, cache: Any, passage: Passage, step: int) -> list[bool]:
    """Asks the questions of a cache that has read the context."""
    if not passage.questions:
        return []
    logits = runner.logits(cache, passage.questions, step, len(passage.questions))
    chosen = logits.argmax(-1).tolist()
    return [
        all(chosen[i - 1] == passage.questions[i] for i in answer) for answer in passage.answers
    ]


def _free_run(
    runner: Runner, cache: Any, logits: torch.Tensor, count: int, reference: Trial | None
) -> list[int]:
    tokens: list[int] = []
    while len(tokens) < count:
        if tokens:
            logits = runner.step(cache, tokens[-1:])[0]
        token = int(logits.argmax())
        if reference is not None and token != reference.free_run[len(tokens)]:
            break
        tokens.append(token)
    return tokens


def work_of(passage: Passage) -> int:
    """What playing it costs, in tokens read."""
    return len(passage.context) + _QUESTION_WORK * len(passage.asked)


def play(
    runner: Runner,
    cache: Any,
    passage: Passage,
    schedule: Schedule,
    reference: Trial | None,
    advance: Callable[[int], None],
) -> Trial:
    """`advance` is told of the work as it is done; see `work_of`."""
    runner.read(cache, passage.context[: -schedule.scored], schedule.chunk, advance)
    before = _stats(cache)
    logits = runner.logits(
        cache, passage.context[-schedule.scored :], schedule.step, schedule.scored
    )
    after = _stats(cache)
    dense_bytes = 0 if isinstance(cache, TideCache) else stock_bytes(cache)
    free_run = _free_run(runner, copy.deepcopy(cache), logits[-1], schedule.free_tokens, reference)
    answers = []
    for i, question in enumerate(passage.asked):
        if reference is None:
            answers.append(ask_stock(runner, cache, question, schedule.step))
        else:
            answers.append(ask(runner, cache, reference.answers[i], schedule.step))
        advance(_QUESTION_WORK)
    recalled = recall(runner, cache, passage, schedule.step)
    advance(schedule.scored)
    return Trial(
        logits.log_softmax(-1),
        recalled,
        free_run,
        _stats(cache)["peak_bytes"] or dense_bytes,
        after["backing_bytes"],
        after["recalls"] - before["recalls"],
        after["backing_read_bytes"] - before["backing_read_bytes"],
        after["index_bytes"],
        answers,
    )
