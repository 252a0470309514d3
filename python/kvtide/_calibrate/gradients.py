"""How much errors in each key and value would move a model's predictions, from one gradient.

The loss is the log-probability of tokens drawn from the model itself. To second order, an
error's KL is then half the expected square of its effect on that loss.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from kvtide._cache import Cache
from kvtide._coding import WINDOW
from kvtide._eval.passages import Passage
from kvtide._options import AMPLE, Layer
from kvtide.hf._hooks import cache_keyword
from kvtide.hf._mask import Mask, unseen
from kvtide.hf._route import Layout, SurveyedRoute
from kvtide.hf._routed import RoutedCache
from kvtide.hf._shapes import survey

SINKS = 4
_BLOCK = 128  # Queries at a time.


@dataclasses.dataclass
class Sensitivity:
    """One layer on one passage. Only queries two or more windows after a token count.

    Attributes:
        keys: [tokens, heads, dim], of the whole windows after the sinks. Likewise `values`.
        key_cost: [tokens, heads]: the loss's variance if each channel of a key had noise of
            variance 1. Likewise `value_cost`.
        sums: [2, 4, heads], for the queries of the text and then those of the questions: the
            weight that the adaptive policy gives the head's windows, and what that weight truly
            costs through noise in logits, through noise in values, and if they are deleted.
    """

    keys: torch.Tensor
    values: torch.Tensor
    key_cost: torch.Tensor
    value_cost: torch.Tensor
    sums: torch.Tensor


def _weights(shape: Layer, logits: torch.Tensor, first: int) -> torch.Tensor:
    """The softmax of [heads, group, queries, keys] logits, whose queries begin at `first`."""
    hidden = unseen(shape, torch.arange(first, logits.shape[3]), torch.arange(logits.shape[3]))
    if shape.soft_cap:
        logits = shape.soft_cap * torch.tanh(logits / shape.soft_cap)
    logits = logits.masked_fill(hidden, -torch.inf)
    if shape.sink_logits is None:
        return logits.softmax(3)
    sinks = torch.tensor(shape.sink_logits).view(*logits.shape[:2], 1, 1)
    return torch.cat([logits, sinks.expand(*logits.shape[:3], 1)], 3).softmax(3)[..., :-1]


class _Layer:
    """Attends exactly, and measures on the way back, a block of queries at a time."""

    def __init__(self, shape: Layer, context: int) -> None:
        self.shape = shape
        self._context = context
        self.found: Sensitivity

    def _blocks(self, tokens: int) -> Iterator[slice]:
        for start, end in ((0, self._context), (self._context, tokens)):
            for first in range(start, end, _BLOCK):
                yield slice(first, min(first + _BLOCK, end))

    def backward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, pull: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """`pull` is the output's gradient. All are [heads, tokens, dim]."""
        heads, tokens, dim = k.shape
        scale = self.shape.scale or dim**-0.5
        q, pull = (x.unflatten(0, (heads, -1)) for x in (q * scale, pull))
        coded = slice(SINKS, tokens - (tokens - SINKS) % WINDOW)
        keys, values = (x.detach()[:, coded].transpose(0, 1) for x in (k, v))
        costs = torch.zeros(2, *keys.shape[:2])
        self.found = Sensitivity(keys, values, costs[0], costs[1], torch.zeros(2, 4, heads))
        dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
        for block in self._blocks(tokens):
            seen, queries, pulls = slice(block.stop), q[:, :, block], pull[:, :, block]
            logits = torch.einsum("hgqd,hkd->hgqk", queries, k[:, seen]).requires_grad_()
            with torch.enable_grad():
                p = _weights(self.shape, logits, block.start)
            (ds,) = torch.autograd.grad(
                p, logits, torch.einsum("hgqd,hkd->hgqk", pulls, v[:, seen])
            )
            dq[:, :, block] = torch.einsum("hgqk,hkd->hgqd", ds, k[:, seen])
            dk[:, seen] += torch.einsum("hgqk,hgqd->hkd", ds, queries)
            dv[:, seen] += torch.einsum("hgqk,hgqd->hkd", p, pulls)
            self._measure(block, p.detach(), ds, queries, pulls)
        return dq.flatten(0, 1) * scale, dk, dv

    def _measure(
        self, block: slice, p: torch.Tensor, ds: torch.Tensor, q: torch.Tensor, pull: torch.Tensor
    ) -> None:
        newest = (torch.arange(block.start, block.stop) - SINKS) // WINDOW - 2
        count = (int(newest[-1]) + 1) * WINDOW
        if count <= 0:
            return
        far = torch.arange(count) // WINDOW <= newest[:, None]
        p, ds = (x[..., SINKS : SINKS + count] * far for x in (p, ds))
        squares, ds_squares, found = p.square(), ds.square(), self.found
        value_cost = torch.einsum("hgqk,hgq->kh", squares, pull.square().sum(3))
        found.key_cost[:count] += torch.einsum("hgqk,hgq->kh", ds_squares, q.square().sum(3))
        found.value_cost[:count] += value_cost
        energy = found.values[:count].square().mean(2)
        # The policy knows only a window's mean, and so overrates a quiet token that draws much.
        assumed = energy.unflatten(0, (-1, WINDOW)).mean(1).repeat_interleave(WINDOW, 0)
        found.sums[int(block.start >= self._context)] += torch.stack(
            [
                (squares.sum((1, 2)).T * assumed).sum(0) / found.values.square().mean(),
                ds_squares.sum((1, 2, 3)),
                (value_cost * energy).sum(0),
                ds.unflatten(3, (-1, WINDOW)).sum((1, 4)).square().sum((1, 2)),
            ]
        )


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, layer: _Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> Any:
        context.layer = layer
        context.save_for_backward(q, k, v)
        cache = Cache([layer.shape], budget=AMPLE, hot_dtype="f32", threads=torch.get_num_threads())
        return cache.attend(0, *(x.detach().transpose(0, 1) for x in (q, k, v)))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, *context.layer.backward(*context.saved_tensors, gradients[0].transpose(0, 1))


class _Route(SurveyedRoute):
    def __init__(self, layout: Layout, context: int) -> None:
        super().__init__(layout)
        self.layers = [_Layer(shape, context) for shape in layout.shapes]

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask
    ) -> torch.Tensor:
        parts = (x[0].float() for x in (q, k, v))
        output: torch.Tensor = _Attention.apply(self.layers[layer], *parts)
        return output.to(q.dtype)[None]


def _loss(logits: torch.Tensor, passage: Passage, generator: torch.Generator) -> torch.Tensor:
    """`logits` are for the end of the context, and then all the questions."""
    prose = logits[: len(logits) - len(passage.questions)].log_softmax(1)
    drawn = torch.multinomial(prose.detach().exp(), 1, generator=generator)
    # A sure answer has no gradient in probability, yet is easily lost. Its margin has one.
    places = torch.tensor([i for answer in passage.answers for i in answer], dtype=torch.long)
    answers = logits[len(prose) + places - 1]
    right = torch.tensor(passage.questions, dtype=torch.long)[places, None]
    margins = answers.gather(1, right)[:, 0] - answers.scatter(1, right, -torch.inf).logsumexp(1)
    signs = 2 * torch.randint(2, margins.shape, generator=generator) - 1
    return prose.gather(1, drawn).sum() + (signs * margins).sum()


def sensitivities(
    model: Any, passage: Passage, generator: torch.Generator
) -> tuple[list[Sensitivity], int]:
    """For each layer with KV; and the number of predictions that the loss sums."""
    context = len(passage.context)
    served, layout = survey(model)
    route = _Route(layout, context)
    ids = torch.tensor([passage.context + passage.questions])
    scored = context // 2
    model.requires_grad_(False)
    with torch.enable_grad():
        logits = model(
            inputs_embeds=model.get_input_embeddings()(ids).requires_grad_(),
            use_cache=True,
            **{cache_keyword(model): RoutedCache(served, route)},
            logits_to_keep=scored + len(passage.questions),
        ).logits[0, -scored - len(passage.questions) :]
        _loss(logits.float(), passage, generator).backward()
    predictions = scored + sum(map(len, passage.answers))
    return [layer.found for layer in route.layers], predictions
