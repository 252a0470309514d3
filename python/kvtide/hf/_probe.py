"""Finds the heads that look things up, by having a model read a text and then asking about it.

On running prose those heads are nearly always idle, so a cache would learn of them too late.
"""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.cache_utils import Cache

from kvtide._eval.passages import NAMES
from kvtide._options import Layer
from kvtide._profile import HeadWeights, LayerProfile, Profile
from kvtide.hf._hooks import AttendingLayer, Handover
from kvtide.hf._runner import Runner
from kvtide.hf._shapes import cache_layers, identity, shapes_of

_TOKENS, _LEAST_TOKENS = 1536, 512
_FACTS, _PASSAGES, _PASSAGE_TOKENS = 8, 8, 24
# A look-up is defined as in kernels/attention.h, for 4 sinks.
_SINKS, _PAGE, _LOOKUP_PAGES = 4, 32, 8


class _WatchingLayer(AttendingLayer):
    """Attends in plain torch, and notes each token's look-up in each KV head."""

    def __init__(self, handover: Handover, shape: Layer) -> None:
        super().__init__(handover)
        self._shape = shape
        self._keys: list[torch.Tensor] = []
        self._values: list[torch.Tensor] = []
        self.lookups: list[torch.Tensor] = []  # Each is [KV heads, tokens].

    def get_seq_length(self) -> int:
        return sum(part.shape[1] for part in self._keys)

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        self._keys.append(k[0])
        self._values.append(v[0])
        keys, values = (torch.cat(rows, 1).float()[:, None] for rows in (self._keys, self._values))
        positions = torch.arange(keys.shape[2], device=q.device)
        asking = positions[-q.shape[2] :, None]
        weights = self._weigh(q[0].float().unflatten(0, (len(keys), -1)), keys, asking - positions)
        pages, own_page = (positions - _SINKS) // _PAGE, (asking - _SINKS) // _PAGE
        distant = (pages > 0) & (own_page - pages >= _LOOKUP_PAGES)
        self.lookups.append((weights.square().sum(1) * distant).sum(-1))
        return (weights @ values).flatten(0, 1).transpose(0, 1)[None].to(q.dtype).contiguous()

    def _weigh(self, queries: torch.Tensor, keys: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """Gives [KV heads, group, queries, keys]."""
        shape = self._shape
        logits = (queries * (shape.scale or shape.head_dim**-0.5)) @ keys.mT
        if shape.soft_cap:
            logits = shape.soft_cap * torch.tanh(logits / shape.soft_cap)
        unseen = (ages < 0) | (ages >= (shape.sliding_window or ages.shape[1]))
        logits.masked_fill_(unseen, -torch.inf)
        if shape.sink_logits is None:
            return logits.softmax(-1)
        sinks = logits.new_tensor(shape.sink_logits).view(*logits.shape[:2], 1, 1)
        return (logits - logits.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()


def _script(runner: Runner) -> tuple[list[int], list[int]]:
    """A text with facts in it; and what follows, which asks for those and for some passages."""
    generator = random.Random(0)
    facts = [
        f"\nThe shelf mark of the {name} ledger is {generator.randrange(10**5, 10**6)}.\n"
        for name in generator.sample(NAMES, _FACTS)
    ]
    recalled = "".join(generator.sample(facts, _FACTS))
    asked = runner.encode(f"\n\nWhat are the shelf marks?{recalled}\nNow repeat some passages.\n")
    lines = list(map(runner.encode, facts))
    gap = runner.encode("\n")
    taken = len(asked) + sum(map(len, lines)) + _PASSAGES * (_PASSAGE_TOKENS + len(gap)) + 1
    room = min(_TOKENS, (runner.context_tokens or 2**30) - taken)
    prose = runner.encode(Path(__file__).with_name("probe.txt").read_text("utf-8"))[: max(0, room)]
    if len(prose) < _LEAST_TOKENS:
        raise ValueError(f"it needs {_LEAST_TOKENS} tokens of text, and has room for {len(prose)}")
    # The last of the prose is too near to be looked up.
    stride = (len(prose) - _PAGE * _LOOKUP_PAGES // 2) // _FACTS
    parts = [prose[i * stride : (i + 1) * stride] for i in range(_FACTS)]
    text = [token for part, line in zip(parts, lines, strict=True) for token in part + line]
    for part in generator.sample(parts, _PASSAGES):
        asked += part[-_PASSAGE_TOKENS:] + gap
    return runner.start_tokens() + text + prose[_FACTS * stride :], asked


def watch(
    runner: Runner, shapes: Sequence[Layer], tokens: Sequence[int], chunk: int
) -> dict[int, torch.Tensor]:
    """Each token's look-up, as [KV heads, tokens], by the layer's number in the model."""
    if max(tokens) >= runner.model.get_input_embeddings().weight.shape[0]:
        raise ValueError("the tokenizer has more tokens than the model")
    layers = cache_layers(runner.model.config, lambda over, i: _WatchingLayer(over, shapes[i]))
    with torch.random.fork_rng(devices=[]):
        runner.read(Cache(layers=layers), tokens, chunk, lambda _: None)
    return {
        number: torch.cat(layer.lookups, 1)
        for number, layer in enumerate(layers)
        if isinstance(layer, _WatchingLayer)
    }


def probe(runner: Runner, chunk: int = 128) -> Profile:
    """A profile with each head's look-up, and nothing else."""
    if runner.model.training:
        raise ValueError("the model is in training mode; call model.eval()")
    shapes = shapes_of(runner.model)[0]
    text, asked = _script(runner)
    layers = []
    found = watch(runner, shapes, text + asked, chunk)
    for shape, (number, lookups) in zip(shapes, found.items(), strict=True):
        means = lookups[:, len(text) :].mean(1)
        if not means.isfinite().all():
            raise ValueError(f"the attention of layer {number} overflows")
        heads = [HeadWeights(1, 1, 1, lookup) for lookup in means.tolist()]
        layers.append(LayerProfile(number, shape.head_dim, heads))
    return Profile(identity(runner.model), "", [], layers)
