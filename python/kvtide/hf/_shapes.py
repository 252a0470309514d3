"""Learns the shape of a model's attention by running one token through it.

A config does not say what a model really passes to attention, and each family names things in its
own way. One forward pass shows the head sizes, scales, soft caps, windows and sinks as they are,
and shows at construction whatever cannot be served.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from kvtide._identity import weights_digest
from kvtide._options import Layer
from kvtide.hf._hooks import AttendingLayer, Handover, Mask, cache_keyword, select_attention


def cache_layers(config: Any, make: Callable[[Handover, int], AttendingLayer]) -> list[Any]:
    """The stock cache's layers, with those that hold keys and values numbered and replaced."""
    layers = DynamicCache(config=config).layers
    handover, count = Handover(), 0
    for index, layer in enumerate(layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            layers[index] = make(handover, count)
            count += 1
        elif isinstance(layer, CacheLayerMixin):
            raise ValueError(f"its layer {index} needs a {type(layer).__name__}")
    return list(layers)


class Place(NamedTuple):
    """Where a model makes its keys, and in what type."""

    device: str
    dtype: torch.dtype


class _ShapeLayer(AttendingLayer):
    def __init__(self, handover: Handover) -> None:
        super().__init__(handover)
        self.shape: Layer | None = None
        self.place = Place("cpu", torch.float32)

    def get_seq_length(self) -> int:
        return 0

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self.shape is not None:
            raise ValueError("several of its layers share one layer's keys and values")
        if not isinstance(mask, Mask) or kwargs.get("position_bias") is not None:
            raise ValueError("it builds its own attention mask or bias")
        if k.device.type not in ("cpu", "cuda"):
            raise ValueError(f"it is on {k.device}, and kvtide runs on the CPU or CUDA")
        if k.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ValueError(f"it runs in {k.dtype}, and kvtide takes float32, float16 or bfloat16")
        sinks = kwargs.get("s_aux")
        self.place = Place(str(k.device), k.dtype)
        self.shape = Layer(
            query_heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=k.shape[3],
            value_dim=v.shape[3],
            scale=kwargs.get("scaling"),
            soft_cap=kwargs.get("softcap"),
            sliding_window=mask.sliding_window,
            sink_logits=None if sinks is None else sinks.flatten().tolist(),
        )
        return q.new_zeros(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


def _rope_frequencies(model: Any, layer_type: str) -> list[float] | None:
    """The layer's RoPE, if the model pairs channel i with channel i + n as kvtide does."""
    for module in model.get_decoder().modules():
        table = getattr(module, f"{layer_type}_inv_freq", getattr(module, "inv_freq", None))
        if isinstance(table, torch.Tensor):
            rotate = getattr(inspect.getmodule(module), "rotate_half", None)
            if rotate is not None and rotate(torch.arange(4.0)).tolist() != [-2, -3, 0, 1]:
                return None
            return list(table.float().tolist())
    return None


def _watch_one_token(model: Any) -> tuple[list[Layer], Place]:
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise ValueError("it is an encoder-decoder model")
    if getattr(config, "kv_lora_rank", None):
        raise ValueError("it uses latent attention")
    if getattr(config, "attention_chunk_size", None):
        raise ValueError("it uses chunked attention")
    layers = cache_layers(model.config, lambda handover, _: _ShapeLayer(handover))
    select_attention(model)
    if not model.config._attn_implementation.startswith("kvtide_"):
        raise ValueError("its attention function cannot be replaced")
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model(input_ids=token, use_cache=True, **{cache_keyword(model): Cache(layers=layers)})

    types = getattr(config, "layer_types", None) or [""] * len(layers)
    turned = getattr(config, "no_rope_layers", None) or [True] * len(layers)
    shapes, places = [], []
    for index, layer in enumerate(layers):
        if not isinstance(layer, _ShapeLayer):
            continue
        if layer.shape is None:
            raise ValueError(f"its layer {index} does not attend over what it caches")
        rope = _rope_frequencies(model, types[index]) if turned[index] else None
        shapes.append(dataclasses.replace(layer.shape, rope_frequencies=rope))
        places.append(layer.place)
    if not shapes:
        raise ValueError("it has no KV cache")
    if len(devices := sorted({place.device for place in places})) > 1:
        raise ValueError(f"its layers are spread over {' and '.join(devices)}")
    return shapes, places[-1]


def shapes_of(model: Any) -> tuple[list[Layer], Place]:
    """Selects kvtide's attention, and gives the layers that have a KV cache and their place.

    Raises ValueError, and leaves the model as it was, if kvtide cannot serve it.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model")
    before = model.config._attn_implementation
    try:
        return _watch_one_token(model)
    except Exception as error:
        model.set_attn_implementation(before)
        raise ValueError(
            f"kvtide cannot serve {type(model).__name__}: {error}; use the stock cache"
        ) from error


def identity(model: Any) -> str:
    """A TideCache's `model_id`."""
    return f"{model.config.model_type}-{weights_digest(model)}"
