"""Wraps the few methods of a model that must know of kvtide's caches.

Each wrapper calls straight through unless it is given such a cache. `generate` itself is not
wrapped, since in `model.generate(cache=TideCache(model, ...))` it is looked up before the cache is
made.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kvtide.hf._arguments import NO_USE_CACHE, check_forward
from kvtide.hf._chunks import chunks, cuts, default_tokens
from kvtide.hf._hooks import cache_keyword
from kvtide.hf._layers import NOT_ROUTED, tag_of
from kvtide.hf._routed import RoutedCache, Served
from kvtide.hf._turns import begin_turn, transcribing

_CACHE_KEYWORDS = ("cache", "past_key_values")
_NOTHING_NEW = "pass the whole conversation with at least one new token, or crop or reset the cache"
_COPIED = ("__module__", "__name__", "__qualname__", "__doc__")  # Annotations may not pickle.
_Method = Callable[..., Any]


def guard(served: Served) -> None:
    """May be called any number of times."""
    for module in served.entries:
        _wrap(module, "forward", _forward)
        _wrap(module, "_prepare_generation_config", _generation_config)
        _wrap(module, "_prefill", _prefill)
        _wrap(module, "_get_candidate_generator", _candidates)
        if served.shifter is not None:
            _wrap(module, "_prepare_position_ids_for_generation", _generation_positions)
    for module in served.modules:
        if hasattr(type(module), "expand_kv"):
            _wrap(module, "expand_kv", _expand_kv)


def _wrap(module: Any, name: str, wrapper: _Method) -> None:
    method = getattr(module, name, None)
    if method is None:
        return
    if not _is_wrapped(inspect.unwrap(method, stop=_is_wrapped)):
        wrapped = functools.partial(wrapper, module, method)
        setattr(module, name, functools.update_wrapper(wrapped, method, _COPIED))


def _is_wrapped(method: Any) -> bool:
    return isinstance(method, functools.partial) and method.func.__module__ == __name__


def _cache_among(values: Iterable[Any]) -> RoutedCache | None:
    for value in values:
        if isinstance(value, RoutedCache):
            return value
    return None


def _renamed(kwargs: dict[str, Any], cache: RoutedCache, keyword: str) -> dict[str, Any]:
    """So that either keyword works with every release of transformers."""
    given = [name for name in _CACHE_KEYWORDS if kwargs.get(name) is not None]
    if len(given) > 1:
        raise ValueError("both cache and past_key_values were passed; pass only cache")
    rest = {name: value for name, value in kwargs.items() if name not in _CACHE_KEYWORDS}
    return rest | {keyword: cache} if given else kwargs


@functools.cache
def _parameters(kind: type) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]  # type: ignore[attr-defined]


class _Pass:
    """Around one guarded forward. Only the outermost of them is the cache's pass."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> "_Pass":
        return self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def begin(
        self, module: Any, cache: RoutedCache, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> dict[str, Any]:
        """Gives the keywords to run with."""
        names = _parameters(module.__class__)
        if not module.can_generate() and isinstance(kwargs.get("logits_to_keep"), int):
            # Layers that share keys would skip most queries, and the policy needs them all.
            kwargs = kwargs | {"logits_to_keep": 0}
        if cache._route.thread == threading.get_ident():
            return kwargs
        if not any(module is entry for entry in cache._served.entries):
            raise RuntimeError(NOT_ROUTED)
        kwargs = _renamed(kwargs, cache, "cache" if "cache" in names else "past_key_values")
        arguments = dict(zip(names, args, strict=False)) | kwargs
        check_forward(arguments, module.config)
        if module.training and module.is_gradient_checkpointing:
            raise ValueError("gradient checkpointing would drop the cache; call model.eval()")
        if "use_cache" in names[len(args) :]:
            kwargs = kwargs | {"use_cache": True}
        inputs = (arguments.get(name) for name in ("input_ids", "inputs_embeds"))
        rows = next((len(given) for given in inputs if given is not None), 1)
        self._stack.enter_context(transcribing(cache, arguments))
        self._stack.enter_context(cache._passing(rows))
        return kwargs


@functools.partial(torch.compiler.disable, recursive=False)
def _run_pass(
    module: Any, forward: _Method, cache: RoutedCache, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    with _Pass() as scope:
        return forward(*args, **scope.begin(module, cache, args, kwargs))


@functools.partial(torch.compiler.disable, recursive=False)
def _run_passes(
    module: Any, forward: _Method, cache: RoutedCache, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """One, unless it is `generate` that asks for a long one."""
    if cache._route.thread is not None:
        return _run_pass(module, forward, cache, args, kwargs)
    is_generating, cache._is_generating = cache._is_generating and not args, False
    if not is_generating:
        cache._transcript.answer_start = None
    if not (is_generating and (starts := cuts(cache, kwargs, cache._chunk_tokens))):
        return _run_pass(module, forward, cache, args, kwargs)
    with cache._whole_or_undone():
        for chunk in chunks(kwargs, starts):
            output = _run_pass(module, forward, cache, args, chunk)
    return output


def _forward(module: Any, forward: _Method, /, *args: Any, **kwargs: Any) -> Any:
    cache = _cache_among([*args, *kwargs.values()])
    if cache is None:
        return forward(*args, **kwargs)
    return _run_passes(module, forward, cache, args, kwargs)


def _expand_kv(module: Any, expand: _Method, /, latents: torch.Tensor, rotary: torch.Tensor) -> Any:
    """Leaves what a layer has tagged for the attention function to absorb."""
    return expand(latents, rotary) if tag_of(latents) is None else (latents, rotary)


def _generation_config(model: Any, prepare: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """A cache that the caller passes overrules what the checkpoint says of caches."""
    cache = _cache_among(kwargs.values())
    if cache is None:
        return prepare(*args, **kwargs)
    if kwargs.get("use_cache") is False:
        raise ValueError(NO_USE_CACHE)
    if (other := kwargs.get("cache_implementation")) is not None:
        raise ValueError(
            f"cache_implementation={other!r} contradicts the TideCache that was passed; leave "
            "out one of them"
        )
    # Here, since PEFT sets this method anew around each call.
    _wrap(model, "prepare_inputs_for_generation", _generation_inputs)
    config, inputs = prepare(*args, **_renamed(kwargs, cache, cache_keyword(model)))
    config.use_cache, config.cache_implementation = True, None
    cache._chunk_tokens = config.prefill_chunk_size or default_tokens(model.device)
    return config, inputs


def _prefill(
    model: Any,
    prefill: _Method,
    /,
    input_ids: torch.Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if (cache := _cache_among(model_kwargs.values())) is not None:
        # Later releases drop a mask that hides nothing, and keep its length.
        begin_turn(cache, input_ids, model_kwargs, getattr(generation_config, "_mask_length", None))
    return prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)


def _candidates(model: Any, prepare: _Method, /, *args: Any, **kwargs: Any) -> Any:
    """Assisted decoding begins with this, and has no `_prefill`."""
    given = kwargs.get("model_kwargs", {})
    if (cache := _cache_among(given.values())) is not None:
        length = getattr(kwargs["generation_config"], "_mask_length", None)
        begin_turn(cache, kwargs["input_ids"], given, length)
    return prepare(*args, **kwargs)


def _generation_positions(
    model: Any, prepare: _Method, /, inputs: torch.Tensor, model_kwargs: dict[str, Any]
) -> Any:
    cache = _cache_among(model_kwargs.values())
    if cache is None:
        return prepare(inputs, model_kwargs)
    with cache._side.lent_to(cache._served.shifter):
        return prepare(inputs, model_kwargs)


def _starts_again(ids: torch.Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether these tokens are the start of the text, by their positions."""
    positions, mask = kwargs.get("position_ids"), kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor):
        return bool(mask.shape[-1] == ids.shape[1])
    if positions is None or positions.shape[-1] != ids.shape[1]:
        return False
    return not positions[..., 0].any()


def _generation_inputs(
    model: Any, prepare: _Method, /, input_ids: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Sees that each token is fed once, and that the model keeps the cache."""
    cache = _cache_among(kwargs.values())
    if cache is None:
        return prepare(input_ids, *args, **kwargs)
    held, new = cache.get_seq_length(), kwargs.get("next_sequence_length")
    positions = kwargs.get("position_ids")
    if held and new is None and positions is not None and not positions.shape[-1]:
        raise ValueError(f"the cache already holds {held} tokens; {_NOTHING_NEW}")  # In chunks.
    if held and new is None and _starts_again(input_ids, kwargs):
        if "next_sequence_length" not in kwargs:
            raise ValueError(
                "with prefill_chunk_size, this release of transformers would feed the tokens in "
                "the cache again; leave it out after the first turn, or upgrade transformers"
            )
        new = kwargs["next_sequence_length"] = input_ids.shape[1] - held  # Assisted decoding.
    if new is not None and new <= 0:
        raise ValueError(
            f"the input has {held + new} tokens, and the cache already holds {held}; {_NOTHING_NEW}"
        )
    inputs = prepare(input_ids, *args, **kwargs)
    cache._is_generating = cache._chunk_tokens > 0
    if _cache_among(inputs.values()) is not None:
        return inputs
    # Phi-3 drops its cache when the text outgrows its short RoPE, to read it all with the long one.
    if held:
        if not _starts_again(input_ids, kwargs):
            raise ValueError(
                "past original_max_position_embeddings the model reads its whole text again, but "
                "was given only a part; pass all of input_ids, and no prefill_chunk_size"
            )
        inputs = prepare(input_ids, *args, **kwargs | {"next_sequence_length": None})
        cache._forget()
    return {**inputs, cache_keyword(model): cache}
