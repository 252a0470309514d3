"""The attention and mask functions that a model uses while it runs with one of kvtide's caches.

Calls that bear no tag of a layer go to the model's own implementation. They come from a tower for
images, or from another thread that is using the model with another cache.
"""

import contextlib
import functools
import inspect
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from kvtide.hf._latent import up_projection
from kvtide.hf._layers import Tag, TaggedLength, tag_of
from kvtide.hf._mask import Mask, UnservableError
from kvtide.hf._padding import would_wait
from kvtide.hf._route import Call

_lock = threading.Lock()
_passes: Counter[int] = Counter()  # Those in progress, by the id of a config.
_own: dict[str, str | None] = {}  # The implementation behind each name that is registered here.


def _attend(
    tag: Tag, module: Any, q: torch.Tensor, k: torch.Tensor, mask: Any, keywords: dict[str, Any]
) -> torch.Tensor:
    layer, v = tag
    number = layer.number
    if getattr(module, "is_kv_shared_layer", False):
        number = module.layer_idx
    if not hasattr(module, "expand_kv"):
        return layer.route.take(Call(number, layer.number, False, q, k, v, mask, keywords))

    # The model caches the latent as its keys, and the rotary part as its values.
    up = up_projection(module, q, k, v.shape[3])
    shifts_matter = keywords.get("s_aux") is not None or keywords.get("softcap")
    if shifts_matter and up.bias is not None:
        raise UnservableError(
            "it has latent attention with sinks or a soft cap, and a kv_b_proj that may have a bias"
        )
    keywords = keywords | {"scaling": keywords.get("scaling") or q.shape[3] ** -0.5}
    q = up.absorb(q)
    if v.shape[3] == 0:  # kvtide needs a rotary channel.
        q, v = (torch.nn.functional.pad(x, (0, 1)) for x in (q, v))
    return up.expand(layer.route.take(Call(number, layer.number, True, q, v, k, mask, keywords)))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention(
    own: str | None,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    if (tag := tag_of(key)) is not None:
        if value is not tag.values:
            raise UnservableError("it changes its values after caching them")
        return _attend(tag, module, query, key, attention_mask, kwargs), None
    if isinstance(attention_mask, Mask):
        raise UnservableError("it attends over keys that it did not cache, or has changed since")
    if own in (None, "eager"):
        stock = sys.modules[inspect.unwrap(type(module).forward).__module__].eager_attention_forward
    else:
        stock = AttentionInterface()[own]
    return stock(module, query, key, value, attention_mask, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _mask(own: str | None, **kwargs: Any) -> Any:
    if not isinstance(kwargs["kv_length"], TaggedLength):
        stock = AttentionMaskInterface().get(own)
        return None if stock is None else stock(**kwargs)
    end, new, given = int(kwargs["kv_length"]), kwargs["q_length"], kwargs.get("attention_mask")
    mask = Mask(
        kwargs["mask_function"],
        bool(kwargs.get("use_vmap")),
        kwargs.get("local_size"),
        range(end - new, end),
    )
    if given is None:
        return mask
    if given.ndim != 2 or len(given) != kwargs["batch_size"] or given.shape[1] < end:
        raise ValueError(
            f"attention_mask is {list(given.shape)}, but must have {kwargs['batch_size']} rows, "
            f"and cover the {end - new} tokens in the cache and the {new} new ones"
        )
    mask.given, real = given[:, :end], given[:, end - new : end]
    if new == 1 and would_wait(real):
        mask.unread = real
    elif not real.all():
        mask.real = real
    return mask


def _name_over(own: str | None) -> str:
    """It hides that of the model's own, as models look for words like "flash" in it."""
    for name, behind in _own.items():
        if behind == own:
            return name
    name = f"kvtide_{len(_own)}"
    AttentionInterface.register(name, functools.partial(_attention, own))
    AttentionMaskInterface.register(name, functools.partial(_mask, own))
    _own[name] = own
    return name


@contextlib.contextmanager
def attending_here(configs: Sequence[Any]) -> Iterator[None]:
    """Selects these functions, until the last pass that uses each config has ended."""
    with _lock:
        for config in configs:
            if config._attn_implementation not in _own:
                config._attn_implementation_internal = _name_over(config._attn_implementation)
            _passes[id(config)] += 1
    try:
        yield
    finally:
        with _lock:
            for config in configs:
                _passes[id(config)] -= 1
                if not _passes[id(config)]:
                    del _passes[id(config)]
                    name = config._attn_implementation
                    config._attn_implementation_internal = _own.get(name, name)


def cache_keyword(model: Any) -> str:
    """The name under which this release of transformers takes a cache."""
    # Some models name no cache, and pass their keywords on to their base model.
    for module in (model, getattr(model, "base_model", model)):
        names = inspect.signature(module.forward).parameters
        if "cache" in names or "past_key_values" in names:
            break
    return "cache" if "cache" in names else "past_key_values"
