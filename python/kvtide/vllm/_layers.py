"""Finds a loaded model's attention layers, and describes them as a cache takes them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention, MLAAttention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import MambaSpec

from kvtide._options import Layer
from kvtide.vllm._backend import Served

# Their other subclasses see other tokens, or write to vLLM's blocks themselves.
_CLASSES = (Attention, ChunkedLocalAttention, MLAAttention)


def find_layers(config: Any, model: Any, stock: Mapping[str, Any]) -> dict[str, Any]:
    """The modules by name, in the order in which they run. `stock` has those that hold a cache."""
    modules = {
        name: module
        for name, module in config.compilation_config.static_forward_context.items()
        if (name in stock and not isinstance(stock[name].spec, MambaSpec))
        or getattr(module, "kv_sharing_target_layer_name", None)
    }
    if not modules:
        raise ValueError("the model has no attention layer with a cache; unset KVTIDE_BUDGET")
    for name, module in modules.items():
        if type(module) not in _CLASSES or not isinstance(module.impl, Served):
            kind = type(module).__name__
            raise ValueError(f"kvtide cannot serve {name}, a {kind}; unset KVTIDE_BUDGET")
    # Zamba2 makes all the uses of one shared block before the next block's, though they alternate.
    turns = {
        use: turn
        for block in model.modules()
        for turn, use in enumerate(getattr(block, "dpa_list", ()))
    }
    return dict(sorted(modules.items(), key=lambda item: turns.get(item[1], 0)))


def adopt_layers(config: Any, modules: Mapping[str, Any]) -> list[Layer]:
    numbers = {name: number for number, name in enumerate(modules)}
    layers = []
    for name, module in modules.items():
        module.impl.index = numbers[name]
        source = module.kv_sharing_target_layer_name
        layer = module.impl.adopt(module, config)
        layers.append(dataclasses.replace(layer, shares_layer=numbers[source] if source else None))
    return layers


def holders_of_heads(config: Any, name: str, layer: Layer) -> int:
    """How many ranks have each of the layer's KV heads."""
    ranks, shape = (
        config.parallel_config.tensor_parallel_size,
        config.model_config.model_arch_config,
    )
    if layer.latent:
        return int(ranks)
    if shape.per_layer_overrides is not None:
        shape = shape[extract_layer_index(name)]
    return max(1, int(ranks // shape.total_num_kv_heads))
