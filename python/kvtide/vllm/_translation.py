"""From a loaded vLLM model and the plugin's settings to one rank's cache options."""

import bisect
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from kvtide import _core
from kvtide._identity import weights_digest
from kvtide._options import Layer
from kvtide._profile import Profile, read_profile
from kvtide.vllm._config import describe_overrides
from kvtide.vllm._settings import Settings
from kvtide.vllm._shape import Shape


def budget_for_rank(
    budget: str, layers: Sequence[Layer], holders: Sequence[int], ranks: int, most_tokens: int
) -> str:
    """A rank's share of a size is its share of the model's keys and values.

    `holders` has, for each layer, the number of ranks that hold each of its KV heads.
    """
    if budget.endswith("%") or budget.lower() == "lossless":
        return budget
    here = whole = 0
    for layer, copies in zip(layers, holders, strict=True):
        if layer.shares_layer is None:
            channels = _channels(layer) * min(most_tokens, _reach(layer) or most_tokens)
            here, whole = here + channels, whole + channels * ranks // copies
    return str(_core.parse_bytes("KVTIDE_BUDGET", budget) * here // whole)


def _with_keys(layers: Sequence[Layer]) -> list[Layer]:
    return [layer for layer in layers if layer.shares_layer is None]


def _channels(layer: Layer) -> int:
    """Of one token's keys and values."""
    return layer.kv_heads * (layer.head_dim + (layer.value_dim or layer.head_dim))


def _reach(layer: Layer) -> int | None:
    return layer.sliding_window or layer.attention_chunk


def options_for_rank(
    config: Any, settings: Settings, model: Any, layers: Sequence[Layer], rank: int
) -> dict[str, Any]:
    model_id = f"vllm-{weights_digest(model)}"
    if overrides := describe_overrides(config.model_config):
        model_id += "-" + hashlib.sha256(overrides.encode()).hexdigest()[:16]
    options: dict[str, Any] = {
        "max_tokens": config.model_config.max_model_len,
        "hot_dtype": "bf16" if config.model_config.dtype == torch.bfloat16 else "f16",
        "model_id": model_id,
        "threads": torch.get_num_threads(),
    }
    if config.speculative_config is not None and any(map(_reach, layers)):
        drafts = config.speculative_config.num_speculative_tokens
        options["rewind_tokens"] = (drafts + 1) * config.max_concurrent_batches
    options |= settings.options
    if "profile" in options:
        options["profile"] = _profile_for_rank(
            config, read_profile(options["profile"]), _with_keys(layers), rank
        )
    return for_model(options, options["model_id"])


def for_model(options: dict[str, Any], model_id: str) -> dict[str, Any]:
    """A cache takes only a profile of its own model."""
    changes: dict[str, Any] = {"model_id": model_id}
    if "profile" in options:
        changes["profile"] = dataclasses.replace(options["profile"], model_id=model_id)
    return options | changes


def _profile_for_rank(config: Any, profile: Profile, layers: Sequence[Layer], rank: int) -> Profile:
    """vLLM fuses and splits the weights, so only the profile's shape can be checked."""
    ranks = config.parallel_config.tensor_parallel_size
    if len(profile.layers) != len(layers) or any(
        max(1, len(whole.heads) // ranks) != layer.kv_heads
        for whole, layer in zip(profile.layers, layers, strict=True)
    ):
        raise ValueError("the profile is for another model: its layers or KV heads differ")
    parts = []
    for whole, layer in zip(profile.layers, layers, strict=True):
        first = rank * len(whole.heads) // ranks
        parts.append(dataclasses.replace(whole, heads=whole.heads[first : first + layer.kv_heads]))
    return dataclasses.replace(profile, layers=parts)


def shape_of(
    cache: _core.Cache, layers: Sequence[Layer], extent_bytes: int, most_tokens: int
) -> Shape:
    """Raises BudgetError if the cache's policy cannot hold `most_tokens`."""
    layers = _with_keys(layers)

    def blocks(tokens: int) -> int:
        return -(-cache.extents_for(tokens) // len(layers))

    lengths, options = range(1, most_tokens + 1), cache.options()
    width = 4 if options.hot_dtype == "f32" else 2
    token_bytes = width * sum(map(_channels, layers))
    return Shape(
        tuple(bisect.bisect_right(lengths, n, key=blocks) for n in range(1, blocks(most_tokens))),
        max(1, extent_bytes * len(layers) // token_bytes),
        min((layer.sliding_window for layer in layers if layer.sliding_window), default=None),
        options.recent_tokens + options.rewind_tokens,
        frozenset(layer.attention_chunk for layer in layers if layer.attention_chunk),
    )
