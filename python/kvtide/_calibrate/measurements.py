"""Gathers the sensitivities of several passages, and makes a profile's choices from them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvtide._calibrate.gradients import Sensitivity, sensitivities
from kvtide._coding import round_trip
from kvtide._core import fit_nvm4_levels
from kvtide._eval.passages import Passage
from kvtide._profile import HeadWeights

Doubles = NDArray[np.float64]

_SAMPLED_ROWS = 128  # Of values, from each layer of each passage.
# An answer's margin has a far steeper gradient than a token of prose.
_QUESTION_WEIGHT = 0.2
_WEIGHT_RANGE = (1e-3, 1e3)


@dataclasses.dataclass(frozen=True)
class Measurements:
    """What calibration measured.

    Attributes:
        kl: [passages, layers, types, 2]: the modeled KL of coding only that layer's keys, or only
            its values, in that type.
        sums: For each layer, `Sensitivity.sums` over all the passages.
    """

    kl: Doubles
    sums: list[Doubles]
    nvm4_levels: list[float]


def _variances(found: Sensitivity, kv_type: str) -> list[float]:
    coded = round_trip(found.keys.numpy(), found.values.numpy(), kv_type)
    return [
        float((cost * (torch.from_numpy(after) - before).square().mean(2)).sum())
        for cost, before, after in (
            (found.key_cost, found.keys, coded.keys),
            (found.value_cost, found.values, coded.values),
        )
    ]


def measure(
    model: Any,
    passages: Sequence[Passage],
    types: Sequence[str],
    seed: int,
    advance: Callable[[int], None],
) -> Measurements:
    generator = torch.Generator().manual_seed(seed)
    kl, sums, samples = [], [], []
    for passage in passages:
        layers, predictions = sensitivities(model, passage, generator)
        variances = [[_variances(found, kv_type) for kv_type in types] for found in layers]
        kl.append(np.array(variances) / 2 / predictions)
        sums.append([found.sums.double().numpy() for found in layers])
        for found in layers:
            rows = found.values.flatten(0, 1)
            if rows.shape[1] == layers[0].values.shape[2]:
                samples.append(rows[torch.randperm(len(rows), generator=generator)[:_SAMPLED_ROWS]])
        advance(1)
    if not np.isfinite(kl).all():
        raise ValueError("the model's gradient overflows; use --dtype float32")
    values = torch.cat(samples)
    return Measurements(
        np.array(kl),
        [np.sum(layer, axis=0) for layer in zip(*sums, strict=True)],
        fit_nvm4_levels(values.flatten().tolist(), values.shape[1]),
    )


def head_weights(sums: Sequence[Doubles]) -> list[list[HeadWeights]]:
    """What each head's errors truly cost, over what the policy assumes; 1 where that is unknown."""
    mixed = [text + _QUESTION_WEIGHT * questions for text, questions in sums]
    assumed, *costs = np.concatenate(mixed, axis=1)
    known = (assumed > 0) & (np.min(costs, axis=0) > 0)
    ratios = np.ones((len(costs), len(assumed)))
    if known.any():
        measured = np.array(costs)[:, known] / assumed[known]
        ratios[:, known] = measured / np.median(measured)
    heads = iter(ratios.clip(*_WEIGHT_RANGE).T.tolist())
    return [[HeadWeights(*next(heads)) for _ in range(layer.shape[1])] for layer in mixed]


def choose_types(kl: Doubles, sizes: Doubles, room: float) -> list[int]:
    """A type for each layer, by the greatest fall in KL for each byte. Both are [layers, types]."""
    layers = np.arange(len(kl))
    chosen = sizes.argmin(1)
    while True:
        added = sizes - sizes[layers, chosen, None]
        fits = (added > 0) & (added <= room - sizes[layers, chosen].sum())
        gains = np.where(fits, (kl[layers, chosen, None] - kl) / np.where(fits, added, 1), 0)
        if gains.max() <= 0:
            return [int(index) for index in chosen]
        layer, index = np.unravel_index(gains.argmax(), gains.shape)
        chosen[layer] = index


def reversed_types(kl: Doubles, sizes: Doubles, chosen: Sequence[int]) -> list[int]:
    """The same types, with the widest going to the least sensitive layers."""
    by_sensitivity = np.argsort(kl.max(1), kind="stable")
    by_width = sorted(chosen, key=lambda index: -sizes[0, index])
    return [by_width[rank] for rank in np.argsort(by_sensitivity)]
