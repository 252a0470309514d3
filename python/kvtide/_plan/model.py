"""Finds a model's shape: from transformers if it has the model, and else from the config alone."""

import dataclasses

from kvtide._options import MAX_LAYERS
from kvtide._plan.config import Config, UnstatedError
from kvtide._plan.shape import Shape
from kvtide._plan.stated import stated_shape
from kvtide._plan.watched import UnwatchedError, watched_shape


def _watched_or_stated(config: Config, hot_dtype: str) -> Shape:
    try:
        return watched_shape(config, hot_dtype)
    except UnwatchedError as error:
        unwatched = str(error)
    try:
        shape = stated_shape(config, 4 if hot_dtype == "f32" else 2)
    except UnstatedError as error:
        raise ValueError(f"{error}; and {unwatched}") from None
    uncounted = shape.uncounted and f"{unwatched}, and {shape.uncounted}"
    return dataclasses.replace(shape, unwatched=unwatched, uncounted=uncounted)


def shape_of(config: Config, hot_dtype: str) -> Shape:
    if (count := config.count("num_hidden_layers", 1)) > MAX_LAYERS:
        raise ValueError(f"the config has {count} layers, but the limit is {MAX_LAYERS}")
    shape = _watched_or_stated(config, hot_dtype)
    reasons = {
        "the parts of the model beside its text model": config.is_nested,
        "the further experts that a batch reads": config.get("num_experts") and not shape.uncounted,
        "that a step reads only some of the experts": config.get("num_experts") and shape.uncounted,
        "layers that read another layer's KV again": config.get("num_kv_shared_layers"),
        "that indexed layers read only some of their KV": shape.stock.grouped,
    }
    more = [reason for reason, holds in reasons.items() if holds]
    return dataclasses.replace(shape, not_modeled=[*shape.not_modeled, *more])
