"""Questions as tokens, put to forks of a cache several at a time."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kvtide._eval.answers import encode_question, greedy_reply
from kvtide._eval.questions import Question
from kvtide._eval.tally import divergence
from kvtide.hf import TideCache
from kvtide.hf._chunks import takes_chunks
from kvtide.hf._hooks import cache_keyword
from kvtide.hf._runner import Runner

_QUOTE = Question("quote", "How does the text go on?", [], "It says:")
# A cache errs most while the model is finding its place, so a longer cue would flatter it.
_CUE_TOKENS, _QUOTED_TOKENS = 2, 8
_BATCH_TOKENS = 400


@dataclasses.dataclass(frozen=True)
class Item:
    """The tokens that follow the passage, and those of the answer."""

    prompt: list[int]
    answer: list[int]

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)


@dataclasses.dataclass(frozen=True)
class Score:
    """The KL at each token of one answer, and whether both caches rank the same token first."""

    kl: NDArray[np.float64]
    same: bool


def quotations(
    runner: Runner, text: Sequence[int], count: int, generator: random.Random
) -> list[Item]:
    """Up to `count` requests to go on from a few of the text's tokens, spread evenly over it."""
    asked, span = encode_question(runner, _QUOTE)[0], _CUE_TOKENS + _QUOTED_TOKENS
    count = min(count, len(text) // span)
    items = []
    for i in range(count):
        start = generator.randint(i * len(text) // count, (i + 1) * len(text) // count - span)
        run = list(text[start : start + span])
        items.append(Item(asked + run[:_CUE_TOKENS], run[_CUE_TOKENS:]))
    generator.shuffle(items)
    return items


def item_for(runner: Runner, exact: TideCache, question: Question, step: int) -> Item:
    """A question that has no answer takes the reply of `exact`, which has read the passage."""
    prompt, answer = encode_question(runner, question)
    return Item(prompt, answer or greedy_reply(runner, exact, question, step))


def _batches(items: Sequence[Item], size: Callable[[Item], int]) -> Iterator[list[int]]:
    """The indices of items that are alike in size."""
    batch: list[int] = []
    for index in sorted(range(len(items)), key=lambda i: size(items[i])):
        if batch and (len(batch) + 1) * size(items[index]) > _BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@torch.no_grad()
def _follow_batch(
    runner: Runner, cache: TideCache, items: Sequence[Item], decode: bool
) -> list[torch.Tensor]:
    # Filler goes after an item's last token, where nothing that is scored can see it.
    width = max(map(len, items)) - 1
    rows = [(item.prompt + item.answer + [0] * width)[:width] for item in items]
    ids = torch.tensor(rows, device=runner.model.device)
    first = min(len(item.prompt) for item in items) - 1
    ends = range(first + 1, width + 1) if decode else [width]
    if not takes_chunks(runner.text_config):
        ends = range(1, width + 1)
    fork, going = cache.fork(), list(range(len(items)))
    arguments = {cache_keyword(runner.model): fork, "use_cache": True}
    parts: list[list[torch.Tensor]] = [[] for _ in items]
    for start, end in itertools.pairwise([0, *ends]):
        unfinished = [at for at, row in enumerate(going) if start < len(items[row]) - 1]
        if len(unfinished) < len(going):
            fork.batch_select_indices(torch.tensor(unfinished))
            going = [going[at] for at in unfinished]
        keep = end - max(start, first)
        output = runner.model(
            input_ids=ids[going, start:end], logits_to_keep=max(1, keep), **arguments
        )
        if keep > 0:
            for row, logits in zip(going, output.logits[:, -keep:], strict=True):
                parts[row].append(logits)
    return [
        torch.cat(own)[len(item.prompt) - 1 - first : len(item) - 1 - first].float().log_softmax(-1)
        for own, item in zip(parts, items, strict=True)
    ]


def follow(
    runner: Runner,
    cache: TideCache,
    items: Sequence[Item],
    advance: Callable[[int], None],
    *,
    decode: bool,
) -> list[torch.Tensor]:
    """For each item, the log-probabilities at its answer's tokens. The cache stays as it was.

    With `decode`, an answer is fed a token at a time, as `generate` does. One pass is quicker, but
    it flatters a backing store: the tokens of a pass share the pages that any of them recalls.
    """
    found: dict[int, torch.Tensor] = {}
    for batch in _batches(items, (lambda item: len(item.prompt)) if decode else len):
        log_probs = _follow_batch(runner, cache, [items[index] for index in batch], decode)
        found.update(zip(batch, log_probs, strict=True))
        advance(len(batch))
    return [found[index] for index in range(len(items))]


def score(ours: torch.Tensor, exact: torch.Tensor) -> Score:
    kl = divergence(ours, exact).double().cpu().numpy()
    return Score(kl, torch.equal(ours.argmax(-1), exact.argmax(-1)))
