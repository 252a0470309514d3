"""Counts a model's weights, and those of them that a step reads."""

import dataclasses
import fnmatch
from collections.abc import Sequence
from typing import Any

from kvtide._plan.config import Config
from kvtide._plan.shape import Matrices, Shape

_ACTIVE_EXPERTS = ("top_k", "num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k")
# Where quantizers list the modules that they leave alone.
_UNQUANTIZED = ("modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules")


@dataclasses.dataclass(frozen=True)
class Weights:
    """In bytes: all of them, and those that one decode step reads."""

    stored: int
    read: int


def _active_experts(model: Any, path: str) -> int:
    """As the nearest module around the experts says, or its router, or else the config."""
    holders = []
    while path:
        path = path.rpartition(".")[0]
        around = model.get_submodule(path)
        holders += [around, *around.children()]
    counts = (
        getattr(holder, name, None)
        for holder in [*holders, model.config]
        for name in _ACTIVE_EXPERTS
    )
    count = next((count for count in counts if type(count) is int), None)
    if count is None:
        raise ValueError("it does not say how many experts a token uses")
    return count


def count_matrices(model: Any, config: Any) -> list[Matrices]:
    """`config` is that of the whole model, and `model` its text part."""
    import torch

    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    shares: dict[int, float] = {}  # Of the weights that are not read whole.
    for path, module in model.named_modules():
        if isinstance(module, torch.nn.Embedding):
            shares[id(module.weight)] = 1 / module.num_embeddings
        elif "Expert" in type(module).__name__ or path.endswith(".experts"):
            is_list = isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
            count = len(module) if is_list else getattr(module, "num_experts", None)
            if count and "shared" not in path:
                share = min(1, _active_experts(model, path) / count)
                shares |= {id(weights): share for weights in module.parameters()}
    extra = []
    if head is not None:
        shares.pop(id(getattr(head, "weight", None)), None)
    elif not model.can_generate():  # The head is in the model around this one.
        size = table.weight.numel()
        is_tied = getattr(config, "tie_word_embeddings", False)
        extra = [Matrices("lm_head.weight", 0 if is_tied else size, size)]
    return extra + [
        Matrices(name, weights.numel(), round(weights.numel() * shares.get(id(weights), 1)))
        for name, weights in model.named_parameters()
    ]


def _unquantized(matrices: Sequence[Matrices], quantization: Any) -> list[Matrices]:
    lists = map(quantization.get, _UNQUANTIZED) if isinstance(quantization, dict) else []
    patterns = [f"*.{name}.*" for names in lists if isinstance(names, list) for name in names]
    return [
        part
        for part in matrices
        if any(fnmatch.fnmatchcase(f".{part.name}.", pattern) for pattern in patterns)
    ]


def _bytes(matrices: Sequence[Matrices], element_bytes: int) -> Weights:
    stored, read = sum(part.stored for part in matrices), sum(part.read for part in matrices)
    return Weights(element_bytes * stored, element_bytes * read)


def weights_of(config: Config, shape: Shape, given_bytes: int | None) -> Weights | None:
    """A given size is spread evenly, over all but what the config says is not quantized.

    Gives None if no size is given, and a sound config does not tell it.
    """
    quantization = config.get("quantization_config")
    if given_bytes is None:
        if shape.is_uneven and not quantization:
            return None
        if unknown := "the weights are quantized" if quantization else shape.uncounted:
            raise ValueError(f"{unknown}; give the weights' size with --weights")
        return _bytes(shape.matrices, 4 if config.get("dtype") == "float32" else 2)
    if shape.uncounted:
        return Weights(given_bytes, given_bytes)
    plain = _bytes(_unquantized(shape.matrices, quantization), 2)
    whole = _bytes(shape.matrices, 2)
    if plain.stored >= min(given_bytes, whole.stored):
        plain = Weights(0, 0)
    share = (whole.read - plain.read) / (whole.stored - plain.stored)
    return Weights(given_bytes, max(1, plain.read + round(share * (given_bytes - plain.stored))))
