"""Learns a model's shape by watching what a hollow copy of it puts in the stock cache."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from kvtide._extras import require
from kvtide._options import Layer
from kvtide._plan.config import Config
from kvtide._plan.hollow import (
    hollow_model,
    multimodal_class,
    parse_config,
    shapes_only,
    takes_cache,
    text_model_class,
)
from kvtide._plan.shape import Grouped, Holding, Shape
from kvtide._plan.weights import count_matrices

_DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}
_PROMPT_TOKENS = 2


class UnwatchedError(Exception):
    """transformers cannot be asked about this config."""


class _UnknowableError(Exception):
    """The model runs, but its cache is not one that can be planned."""


def _family(config: Config) -> str:
    family = config.fields.get("model_type")
    if not family or not isinstance(family, str):
        raise UnwatchedError("with no model_type, transformers cannot be asked")
    try:
        require("hf", "torch", "transformers")
    except ImportError as error:
        raise UnwatchedError(f"to ask the model itself, {error}") from None
    import transformers

    if family not in transformers.CONFIG_MAPPING:
        raise UnwatchedError(f"transformers {transformers.__version__} has no {family} model")
    return family


def _check_same_model(config: Config, text: Any) -> None:
    """A model with code of its own may have the name of a family whose fields are others."""
    for name in ("hidden_size", "num_attention_heads"):
        if config.fields.get("auto_map") and config.get(name) not in (None, getattr(text, name)):
            raise ValueError(f"it would take its own {name}, and not that of the config")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    import transformers

    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(before)


def _tensors(holder: Any) -> Iterator[Any]:
    """All that a cache's attributes reach, but for counters."""
    if hasattr(holder, "nbytes"):
        yield from [holder] if holder.ndim else []
    elif isinstance(holder, dict | list | tuple):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item)
    elif type(holder).__module__.startswith("transformers."):
        yield from _tensors(vars(holder))


def _bytes(holder: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(holder))


def _state_bytes(model: Any, cache: Any) -> int:
    """What is held beside the rows. RecurrentGemma keeps its state in its modules."""
    names = ("keys", "values", "compressed_states")
    rows = [getattr(layer, name, None) for layer in cache.layers for name in names]
    loose = [v for module in model.modules() for v in vars(module).values() if hasattr(v, "nbytes")]
    return _bytes(cache) - _bytes(rows) + _bytes(loose)


def _note_groups(layer: Any, groups: list[Grouped]) -> None:
    update = layer.update_compressed_states

    def noting(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(update).bind(*args, **kwargs)
        call.apply_defaults()
        rows = update(*args, **kwargs)
        groups.append(Grouped(call.arguments["group_size"], rows.nbytes // rows.shape[1]))
        return rows

    layer.update_compressed_states = noting


def _run(model: Any, generates: bool) -> tuple[Any, list[Grouped], int]:
    """The cache that the model fills in a prompt and a step, its compressed rows and its state."""
    import torch
    import transformers

    from kvtide.hf._hooks import cache_keyword

    def forward(tokens: int, cache: Any) -> Any:
        ids = torch.ones(1, tokens, dtype=torch.long)
        inputs = {"use_cache": True, "return_dict": True, cache_keyword(model): cache}
        outputs = model(input_ids=ids, **inputs).values()
        return next((out for out in outputs if isinstance(out, transformers.Cache)), cache)

    before = _state_bytes(model, transformers.DynamicCache())
    whole = forward(_PROMPT_TOKENS, None)
    if whole is None and generates and getattr(model.config, "is_decoder", True):
        # It may fill only a cache that it is given.
        whole = forward(_PROMPT_TOKENS, transformers.DynamicCache(config=model.config))
    cache = getattr(whole, "self_attention_cache", whole)
    if cache is None or all(getattr(layer, "keys", None) is None for layer in cache.layers):
        raise _UnknowableError("it has no layer with a KV cache")
    groups: list[Grouped] = []
    for layer in cache.layers:
        if hasattr(layer, "update_compressed_states"):
            _note_groups(layer, groups)
    state_bytes = _state_bytes(model, cache)
    forward(1, whole)
    if _state_bytes(model, cache) != state_bytes:
        raise _UnknowableError("its cache grows in a way of its own")
    return cache, groups, state_bytes - before


def _layer(held: Any, kind: str | None, is_latent: bool) -> Layer:
    _, heads, rows, key_dim = held.keys.shape
    window = getattr(held, "sliding_window", None)
    if window is not None and window < 2:
        raise _UnknowableError(f"it has a sliding window of {window}")
    seen = _PROMPT_TOKENS + 1
    if rows != (seen if window is None else min(seen, window - 1)):
        raise _UnknowableError("it does not cache one row for each token")
    layer = Layer(heads, heads, key_dim, held.values.shape[3])
    if is_latent and heads == 1:  # transformers keeps the latent where the keys would be.
        layer = Layer(1, 1, held.values.shape[3], key_dim, latent=True)
    if kind == "chunked_attention":
        return dataclasses.replace(layer, attention_chunk=window)
    return dataclasses.replace(layer, sliding_window=window)


def _holding(model: Any, generates: bool) -> Holding:
    cache, groups, state_bytes = _run(model, generates)
    kinds = dict(enumerate(getattr(model.config.get_text_config(), "layer_types", None) or []))
    is_latent = any(hasattr(module, "kv_b_proj") for module in model.modules())
    layers, sizes = [], []
    for index, held in enumerate(cache.layers):
        if getattr(held, "keys", None) is not None and held.keys.numel():
            layers.append(_layer(held, kinds.get(index), is_latent))
            sizes.append((held.keys.nbytes + held.values.nbytes) // held.keys.shape[2])
    return Holding(layers, sizes, groups, state_bytes)


def _as_served(model: Any, stock: Holding) -> tuple[list[Layer], str | None]:
    """The layers that a TideCache would make; or the stock cache's, and why it would refuse."""
    from kvtide.hf._shapes import shapes_of

    try:
        layers = shapes_of(model)[0]
    except ValueError as refusal:
        return list(stock.layers), str(refusal)
    return [dataclasses.replace(layer, rope_frequencies=None) for layer in layers], None


def _watch(config: Config, hot_dtype: str) -> Shape:
    import torch

    parsed = parse_config(config.fields)
    text = parsed.get_text_config(decoder=True)
    _check_same_model(config, text)
    if parsed.is_encoder_decoder:
        raise _UnknowableError("it is an encoder-decoder model")
    model_class = text_model_class(parsed)
    if model_class is None:
        raise _UnknowableError("transformers has no text model for it")
    # This comes before it is built, as some such models would then fetch kernels from the hub.
    if not takes_cache(model_class):
        raise _UnknowableError("it takes no KV cache")
    model = hollow_model(model_class, parsed, _DTYPES[hot_dtype])
    with torch.no_grad(), shapes_only():
        stock = _holding(model, model.can_generate() or multimodal_class(parsed) is not None)
        tide_layers, refusal = _as_served(model, stock)
    return Shape(
        source="transformers",
        all_layers=max(len(stock.layers), getattr(text, "num_hidden_layers", 0)),
        default_context=getattr(text, "max_position_embeddings", None),
        stock=stock,
        tide_layers=tide_layers,
        refusal=refusal,
        matrices=count_matrices(model, parsed),
        uncounted=None,
        not_modeled=[],
    )


def watched_shape(config: Config, hot_dtype: str) -> Shape:
    family = _family(config)
    try:
        with _quiet():
            return _watch(config, hot_dtype)
    except _UnknowableError as error:
        raise ValueError(f"cannot plan this {family} model: {error}") from None
    except Exception as error:  # A model's code may raise anything on a config that is wrong.
        cause = " ".join(str(error).split()).rstrip(".")
        raise UnwatchedError(
            f"transformers cannot run a {family} model with this config: {cause}"
        ) from error
