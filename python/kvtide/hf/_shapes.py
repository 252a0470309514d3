"""Learns the shape of a model's attention by running one token through it.

A config does not say what a model really passes to attention, and each family names things in its
own way. One forward pass shows the head sizes, scales, soft caps, windows and sinks as they are,
and shows at construction whatever cannot be served.
"""

import inspect
import math
from dataclasses import replace
from typing import Any

import torch

from kvtide._identity import weights_digest
from kvtide._options import Layer
from kvtide.hf._arguments import PASSING
from kvtide.hf._guards import guard
from kvtide.hf._hooks import cache_keyword
from kvtide.hf._layers import AttendingLayer
from kvtide.hf._mask import OWN_MASK, Mask, UnservableError
from kvtide.hf._route import Call, Layout, Route
from kvtide.hf._routed import RoutedCache, Served
from kvtide.hf._side_state import ROPE_DELTAS

# What a tensor that is passed to attention under each name stands for.
_FEATURES = {
    "position_bias": "a position bias",
    "indices": "a sparse indexer",
    "block_indices": "a sparse indexer",
}


class _Survey(Route):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[int, Call] = {}

    def take(self, call: Call) -> torch.Tensor:
        q, k = call.q, call.k
        if call.number in self.calls:
            raise UnservableError(f"its layer {call.number} attends more than once in a pass")
        for name, value in call.keywords.items():
            if isinstance(value, torch.Tensor) and name not in PASSING:
                feature = _FEATURES.get(name, f"a tensor of its own, {name}")
                raise UnservableError(f"its attention takes {feature}")
        if not isinstance(call.mask, Mask) or call.mask.is_custom:
            raise UnservableError(OWN_MASK)
        if call.keywords.get("is_causal") is False:
            raise UnservableError("its attention is not causal")
        if k.device.type not in ("cpu", "cuda"):
            raise UnservableError(f"it is on {k.device}, and kvtide runs on the CPU or CUDA")
        if k.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise UnservableError(
                f"it runs in {k.dtype}, and kvtide takes float32, float16 or bfloat16"
            )
        if q.shape[2] != 1 or k.shape[2] != 1:
            raise UnservableError("it adds tokens of its own to those that it is given")
        self.calls[call.number] = call
        return q.new_zeros(len(q), 1, q.shape[1], call.v.shape[3])


def _rope_frequencies(model: Any, number: int) -> list[float] | None:
    """The layer's RoPE, if the model pairs channel i with channel i + n as kvtide does."""
    config = model.config.get_text_config(decoder=True)
    types, turned = (getattr(config, name, None) for name in ("layer_types", "no_rope_layers"))
    if turned and not turned[number]:
        return None
    for module in model.get_decoder().modules():
        name = f"{types[number] if types else ''}_inv_freq"
        table = getattr(module, name, getattr(module, "inv_freq", None))
        if isinstance(table, torch.Tensor):
            rotate = getattr(inspect.getmodule(module), "rotate_half", None)
            if rotate is not None and rotate(torch.arange(4.0)).tolist() != [-2, -3, 0, 1]:
                return None
            return list(table.float().tolist())
    return None


def _shape(model: Any, call: Call, numbers: list[int]) -> Layer:
    chunk = getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None)
    is_chunked = call.mask.span == chunk and call.mask.is_chunked(call.k.device)
    sinks = call.keywords.get("s_aux")
    return Layer(
        query_heads=call.q.shape[1],
        kv_heads=call.k.shape[1],
        head_dim=call.k.shape[3],
        value_dim=call.v.shape[3],
        scale=call.keywords.get("scaling"),
        soft_cap=call.keywords.get("softcap"),
        sliding_window=None if is_chunked else call.mask.span,
        sink_logits=None if sinks is None else sinks.flatten().tolist(),
        rope_frequencies=None if call.latent else _rope_frequencies(model, call.source),
        latent=call.latent,
        attention_chunk=call.mask.span if is_chunked else None,
        shares_layer=None if call.source == call.number else numbers.index(call.source),
    )


def _check_kind(served: Served) -> None:
    """Refuses what is plain without running it."""
    model = served.model
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise UnservableError("it is an encoder-decoder model")
    if not getattr(config, "is_causal", True):
        raise UnservableError("its attention is not causal")
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        raise UnservableError("it keeps its state in a cache of its own kind")
    # Only RecurrentGemma is known never to change that state in place.
    if served.slots and config.model_type != "recurrent_gemma":
        raise UnservableError("it keeps recurrent state in its modules, and not in the cache")
    decoders = [entry for entry in served.entries if type(entry.config) is type(config)]
    if not (decoders or [model])[-1]._can_set_attn_implementation():
        has_alibi = getattr(config, "alibi", any("alibi" in name for name in dir(model.base_model)))
        raise UnservableError(
            "it has ALiBi biases, and its attention function cannot be replaced"
            if has_alibi
            else "its attention function cannot be replaced"
        )


def _run_one_token(model: Any, **arguments: Any) -> None:
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        model(input_ids=token, **arguments)


def _watch_one_token(model: Any, cache: RoutedCache) -> None:
    """Whatever goes wrong, it says what the model does, and not where that broke."""
    count = len(cache.layers)
    try:
        _run_one_token(model, output_attentions=False, **{cache_keyword(model): cache})
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if len(cache.layers) != count:
            raise UnservableError("it loops over its layers, with more keys each time") from error
        if isinstance(error, UnservableError):
            raise
        if model.training:
            raise UnservableError("it is in training mode, so call model.eval()") from error
        try:
            _run_one_token(model)
        except Exception:
            raise UnservableError("it does not run on input_ids alone") from error
        raise UnservableError("it works on the tensors of its cache or mask itself") from error
    if len(cache.layers) != count:
        raise UnservableError("it loops over its layers, with more keys each time")


def _check_calls(model: Any, cache: RoutedCache, calls: dict[int, Call]) -> None:
    config = model.config.get_text_config(decoder=True)
    holders = [layer for layer in cache.layers if isinstance(layer, AttendingLayer)]
    if not calls:
        raise UnservableError("it does not attend over a cache of keys and values")
    if idle := [layer.number for layer in holders if layer.number not in calls]:
        raise UnservableError(
            f"its layer {idle[0]} is for cross-attention"
            if idle[0] in getattr(config, "cross_attention_layers", ())
            else f"its layer {idle[0]} keeps its state outside the cache"
        )
    context = getattr(config, "max_position_embeddings", None) or math.inf
    for layer in holders:
        if (layer.sliding_window or math.inf) < (calls[layer.number].mask.span or context):
            raise UnservableError("its cache drops tokens that its mask would still show")
    if len(devices := sorted({str(call.k.device) for call in calls.values()})) > 1:
        raise UnservableError(f"its layers are spread over {' and '.join(devices)}")


def _survey(served: Served) -> Layout:
    model, route = served.model, _Survey()
    _check_kind(served)
    cache = RoutedCache(served, route)
    if not any(isinstance(layer, AttendingLayer) for layer in cache.layers):
        raise UnservableError("it has no KV cache")
    guard(served)
    _watch_one_token(model, cache)
    _check_calls(model, cache, route.calls)

    numbers = sorted(route.calls)
    calls = [route.calls.pop(number) for number in numbers]
    shapes = [_shape(model, call, numbers) for call in calls]
    for number, shape in zip(numbers, shapes, strict=True):
        if shape.shares_layer is not None:
            owner = shapes[shape.shares_layer]
            if owner != replace(shape, shares_layer=None, sink_logits=owner.sink_logits):
                raise UnservableError(
                    f"its layer {number} shares the keys of a layer with another window or shape"
                )
    settings = [
        {name: value for name, value in call.keywords.items() if name not in PASSING}
        for call in calls
    ]
    for found in settings:
        found.pop("output_attentions", None)
    signatures = (inspect.signature(module.forward) for module in served.entries)
    states = cache._side.tensors()
    return Layout(
        shapes,
        numbers,
        settings,
        frozenset(name for signature in signatures for name in signature.parameters),
        {name: state.shape for name, state in states.items() if name != ROPE_DELTAS},
        str(calls[-1].k.device),
        calls[-1].k.dtype,
    )


def survey(model: Any) -> tuple[Served, Layout]:
    """Makes the model ready for a `RoutedCache`. Raises ValueError if kvtide cannot serve it."""
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model is a {type(model).__name__}, but must be a transformers model")
    if hasattr(model, "get_base_model"):  # PEFT's wrapper, whose adapters are in the model itself.
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("kvtide cannot serve prompt or prefix tuning; use the stock cache")
        model = model.get_base_model()
    served = Served(model)
    try:
        return served, _survey(served)
    except UnservableError as error:
        feature, cause = str(error), error.__cause__
    raise ValueError(
        f"kvtide cannot serve {type(model).__name__}: {feature}; use the stock cache"
    ) from cause


def identity(model: Any) -> str:
    """A TideCache's `model_id`."""
    return f"{model.config.model_type}-{weights_digest(model)}"


def shapes_of(model: Any) -> tuple[list[Layer], list[int]]:
    """The layers that a TideCache would make, and their numbers in the model."""
    layout = survey(model)[1]
    return layout.shapes, layout.numbers
