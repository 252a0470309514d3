"""Finds the heads that look things up, by having a model read a text and then asking about it.

On running prose those heads are nearly always idle, so a cache would learn of them too late.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import torch

from kvtide._eval.passages import NAMES
from kvtide._options import Layer
from kvtide._profile import HeadWeights, LayerProfile, Profile
from kvtide.hf._mask import Mask, unseen
from kvtide.hf._route import Layout, SurveyedRoute
from kvtide.hf._routed import RoutedCache
from kvtide.hf._runner import Runner
from kvtide.hf._shapes import identity, survey

_TOKENS, _LEAST_TOKENS = 1536, 512
_FACTS, _PASSAGES, _PASSAGE_TOKENS = 8, 8, 24
# A look-up is defined as in kernels/attention.h, for 4 sinks.
_SINKS, _PAGE, _LOOKUP_PAGES = 4, 32, 8
_QUERIES = 32  # Those whose weights are held at once.


class _Watcher(SurveyedRoute):
    """Attends in plain torch, and notes each token's look-up in each KV head."""

    def __init__(self, layout: Layout, tokens: int) -> None:
        super().__init__(layout)
        self._tokens = tokens
        # Each is made whole at once, since pieces would leave the heap full of holes.
        self._rows: dict[int, list[torch.Tensor]] = {}
        self.lookups: dict[int, torch.Tensor] = {}  # [KV heads, tokens], for layers that hold keys.

    def attend(
        self, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Mask
    ) -> torch.Tensor:
        shape = self.layout.shapes[layer]
        owner = layer if shape.shares_layer is None else shape.shares_layer
        new = slice(self.columns, self.columns + q.shape[2])
        if owner == layer:
            if layer not in self._rows:
                size = (k.shape[1], self._tokens)
                self._rows[layer] = [x.new_empty(*size, x.shape[3]) for x in (k, v)]
                self.lookups[layer] = k.new_zeros(size, dtype=torch.float)
            for rows, fresh in zip(self._rows[layer], (k, v), strict=True):
                rows[:, new] = fresh[0]
        keys, values = (rows[:, : new.stop].float() for rows in self._rows[owner])
        if shape.latent:
            keys = torch.cat([values, keys], -1)
        positions = torch.arange(keys.shape[1], device=q.device)
        asking = positions[-q.shape[2] :]
        queries = q[0].float().unflatten(0, (len(keys), -1))
        hidden = unseen(shape, asking, positions)
        pages, own_page = (positions - _SINKS) // _PAGE, (asking[:, None] - _SINKS) // _PAGE
        distant = (pages > 0) & (own_page - pages >= _LOOKUP_PAGES)
        output: torch.Tensor = queries.new_empty(*queries.shape[:3], values.shape[2])
        for start in range(0, len(asking), _QUERIES):
            some = slice(start, start + _QUERIES)
            weights = _weigh(shape, queries[:, :, some], keys, hidden[some])
            output[:, :, some] = (weights.flatten(1, 2) @ values).unflatten(1, weights.shape[1:3])
            self.lookups[owner][:, new][:, some] += (weights.square_().sum(1) * distant[some]).sum(
                -1
            )
        output = output.flatten(0, 1)
        return output.transpose(0, 1)[None].to(q.dtype).contiguous()


def _weigh(
    shape: Layer, queries: torch.Tensor, keys: torch.Tensor, hidden: torch.Tensor
) -> torch.Tensor:
    """Gives [KV heads, group, queries, keys]."""
    scaled = queries * (shape.scale or shape.head_dim**-0.5)
    logits = torch.einsum("hgqd,hkd->hgqk", scaled, keys)
    if shape.soft_cap:
        logits = shape.soft_cap * torch.tanh(logits / shape.soft_cap)
    logits.masked_fill_(hidden, -torch.inf)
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


def watch(runner: Runner, tokens: Sequence[int], chunk: int) -> dict[int, torch.Tensor]:
    """Each token's look-up, as [KV heads, tokens], by the number of each layer that holds keys.

    It sums over the layers that share those.
    """
    if max(tokens) >= runner.model.get_input_embeddings().weight.shape[0]:
        raise ValueError("the tokenizer has more tokens than the model")
    served, layout = survey(runner.model)
    watcher = _Watcher(layout, len(tokens))
    with torch.random.fork_rng(devices=[]):
        runner.read(RoutedCache(served, watcher), tokens, chunk, lambda _: None)
    return {layout.numbers[i]: found for i, found in watcher.lookups.items()}


def probe(runner: Runner, chunk: int = 128) -> Profile:
    """A profile with each head's look-up, and nothing else."""
    if runner.model.training:
        raise ValueError("the model is in training mode; call model.eval()")
    owners = survey(runner.model)[1].owners()
    text, asked = _script(runner)
    layers = []
    found = watch(runner, text + asked, chunk)
    for number, shape in owners.items():
        means = found[number][:, len(text) :].mean(1)
        if not means.isfinite().all():
            raise ValueError(f"the attention of layer {number} overflows")
        heads = [HeadWeights(1, 1, 1, lookup) for lookup in means.tolist()]
        layers.append(LayerProfile(number, shape.head_dim, heads))
    return Profile(identity(runner.model), "", [], layers)
