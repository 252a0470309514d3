"""A cache's options, and their translation for the C++ library, which checks their values."""

import dataclasses
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from kvtide import _core
from kvtide._profile import Profile, read_profile


@dataclasses.dataclass(frozen=True)
class Layer:
    """One attention layer.

    Attributes:
        head_dim: The size of a key, and so of a query unless the layer is latent.
        value_dim: The size of a value. By default `head_dim`.
        scale: Multiplies the logits. By default 1 / sqrt(the size of a query).
        soft_cap: Logits become soft_cap * tanh(logit / soft_cap).
        sliding_window: A query sees this many tokens, itself included.
        sink_logits: A learned logit for each query head, which joins the softmax and has no value.
        rope_frequencies: The keys' RoPE, in radians a position: n frequencies turn channels i and
            i + n together. Only the int2 format uses it.
        attention_chunk: Positions fall into chunks of this size, and a query sees only its own.
        latent: Latent attention, in the absorbed form: a value is the latent, and a key is the
            rotary part. A query's first `value_dim` channels meet the value, and its other
            `head_dim` the key.
        shares_layer: An earlier layer whose keys and values this one attends, in place of any of
            its own. The two may differ only in `sink_logits`. A step gives all such layers the
            same new rows, in order, and the last of them stores those.
    """

    query_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    scale: float | None = None
    soft_cap: float | None = None
    sliding_window: int | None = None
    sink_logits: Sequence[float] | None = None
    rope_frequencies: Sequence[float] | None = None
    attention_chunk: int | None = None
    latent: bool = False
    shares_layer: int | None = None


class Options(TypedDict, total=False):
    """What every kind of cache takes besides its shape and budget. None means the default."""

    max_tokens: int | None
    policy: str | None
    hot_dtype: str | None
    sink_tokens: int | None
    recent_tokens: int | None
    kv_types: str | Sequence[str] | None
    model_id: str | None
    backing: str | os.PathLike[str] | None
    backing_limit: str | int | None
    profile: str | os.PathLike[str] | Profile | None
    nvm_noise: str | None
    rewind_tokens: int | None
    device: str | None
    threads: int | None
    kernels: str | None


AMPLE = "1TiB"  # A budget costs nothing until it is used.
SHARE_FLOOR_TOKENS = 2048  # A share of fewer would barely hold the recent tokens.
WHOLE_NUMBER_OPTIONS = ("max_tokens", "sink_tokens", "recent_tokens", "rewind_tokens", "threads")
POOL_OPTIONS = ("device", "threads", "kernels")
_LAYER_OPTIONS = tuple(field.name for field in dataclasses.fields(Layer))
_REQUIRED_LAYER_OPTIONS = _LAYER_OPTIONS[:3]
MAX_LAYERS = 1024
_EXPECTED = {
    "policy": "a name",
    "kernels": "a name",
    "model_id": "text",
    "budget": 'a number of bytes, or text like "64MiB", "10%" or "lossless"',
    "backing_limit": 'a number of bytes, or text like "1GiB"',
    "max_bytes": 'a number of bytes, or text like "8GiB"',
    "kv_types": 'text like "tide8/tide4"',
    "nvm_noise": 'text like "storage=3%"',
    "scale": "a number",
    "soft_cap": "a number",
    "latent": "True or False",
    "sink_logits": "a list of numbers",
    "rope_frequencies": "a list of numbers",
}


def check_names(options: Mapping[str, Any], also: Sequence[str] = ()) -> None:
    known = ["budget", *also, *Options.__annotations__]
    for name in options:
        if name not in known:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(known)}")


def _assign(target: object, values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        if value is None:
            continue
        try:
            setattr(target, name, value.tolist() if hasattr(value, "tolist") else value)
        except TypeError:
            expected = _EXPECTED.get(name, "a whole number below 2**31")
            raise TypeError(f"{name} is {value!r}, but must be {expected}") from None


def _layers(layers: int | Sequence[Layer], shape: Mapping[str, Any]) -> Sequence[Layer]:
    if isinstance(layers, numbers.Integral):
        if not 1 <= int(layers) <= MAX_LAYERS:
            raise ValueError(f"layers is {layers}, but must be from 1 to {MAX_LAYERS}")
        if missing := [name for name in _REQUIRED_LAYER_OPTIONS if shape.get(name) is None]:
            raise TypeError(f"with a number of layers, also give {', '.join(missing)}")
        return [Layer(**shape)] * int(layers)
    if not isinstance(layers, Sequence) or not all(isinstance(one, Layer) for one in layers):
        raise TypeError(f"layers is {layers!r}, but must be a count or a list of kvtide.Layer")
    if shape:
        raise TypeError(f"with a list of layers, set {', '.join(shape)} in each kvtide.Layer")
    return layers


def check_layer(layer: Any, count: int) -> None:
    if not isinstance(layer, numbers.Integral):
        raise TypeError(f"layer is {layer!r}, but must be a whole number")
    if not 0 <= int(layer) < count:
        raise ValueError(f"layer is {layer}, but must be from 0 to {count - 1}")


def native_layers(layers: Sequence[Layer]) -> list[_core.LayerOptions]:
    translated = [_core.LayerOptions() for _ in layers]
    for native, layer in zip(translated, layers, strict=True):
        _assign(native, vars(layer))
    return translated


def pool_options(options: Mapping[str, Any], max_bytes: Any = None) -> _core.PoolOptions:
    if unknown := [name for name in options if name not in POOL_OPTIONS]:
        raise TypeError(f"unknown option {unknown[0]!r}; the options are {', '.join(POOL_OPTIONS)}")
    pool, device = _core.PoolOptions(), options.get("device")
    _assign(pool, {**options, "device": None if device is None else str(device)})  # Or torch's.
    if max_bytes is not None:
        pool.max_bytes = _core.parse_bytes("max_bytes", size_text("max_bytes", max_bytes))
    return pool


def size_text(name: str, size: Any) -> str:
    if name == "budget" and isinstance(size, float) and 0 < size < 1:
        raise ValueError(f'budget is {size} bytes; for a share, write "{100 * size:g}%"')
    if not isinstance(size, str | numbers.Real):
        raise TypeError(f"{name} is {size!r}, but must be {_EXPECTED[name]}")
    return str(size)


def backing_place(backing: Any) -> str:
    """A path object always names a directory, even one called "memory"."""
    if isinstance(backing, os.PathLike):
        return str(Path(backing).absolute())
    if not isinstance(backing, str | None):
        raise TypeError(f'backing is {backing!r}, but must be "memory" or a directory')
    return backing or ""


def translate(
    layers: int | Sequence[Layer], budget: str | int, options: Mapping[str, Any]
) -> tuple[_core.CacheOptions, _core.PoolOptions]:
    """Sorts keyword options into those of the layers, the cache and the pool."""
    check_names(options, also=["layers", *_LAYER_OPTIONS])
    given = {name: value for name, value in options.items() if value is not None}
    shape = {name: given.pop(name) for name in _LAYER_OPTIONS if name in given}
    pool = pool_options({name: given.pop(name, None) for name in POOL_OPTIONS})

    given["budget"] = size_text("budget", budget)
    if "backing_limit" in given:
        given["backing_limit"] = size_text("backing_limit", given["backing_limit"])
    given["backing"] = backing_place(given.get("backing"))
    if "hot_dtype" in given:
        given["hot_dtype"] = str(given["hot_dtype"]).removeprefix("torch.")
    if isinstance(given.get("kv_types"), list | tuple):
        given["kv_types"] = ",".join(map(str, given["kv_types"]))
    if "profile" in given:
        given["profile"] = read_profile(given["profile"]).native()
    cache = _core.CacheOptions()
    _assign(cache, given)
    cache.layers = native_layers(_layers(layers, shape))
    if warning := cache.warning():
        warnings.warn(warning, stacklevel=3)
    return cache, pool
