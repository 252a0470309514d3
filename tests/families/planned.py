"""Holds `kvtide plan` to what a real model really puts in the stock cache."""

import json

import torch
import transformers

from helpers import tokens
from kvtide._plan.config import Config
from kvtide._plan.hollow import text_model_class
from kvtide._plan.model import shape_of
from kvtide._plan.stated import stated_shape
from kvtide.hf._hooks import cache_keyword
from tiny import WINDOW
from trial import reason_in

ALWAYS, WITH_TRANSFORMERS, NEVER = "planned", "planned with transformers", "not planned"
_LENGTHS = (WINDOW - 7, 2 * WINDOW + 5)  # Within a window, and beyond it.


@torch.no_grad()
def _filled_cache(model, length):
    """The model's own cache, or None, after a prompt and a step."""

    def forward(ids, cache):
        outputs = model(input_ids=ids, use_cache=True, **{cache_keyword(model): cache}).values()
        return next((out for out in outputs if isinstance(out, transformers.Cache)), cache)

    cache = forward(tokens(length - 1), None)
    if cache is None:
        cache = forward(tokens(length - 1), transformers.DynamicCache(config=model.config))
    cache = forward(tokens(1), cache)
    return getattr(cache, "self_attention_cache", cache)


def kv_bytes(model, length):
    """The bytes of the stock cache's keys, values and compressed rows.

    A step attends over a whole window, which is what a plan counts. The stock cache then drops the
    oldest row, as the next token will not see it; so that one row is added back.
    """
    total = 0
    for layer in _filled_cache(model, length).layers:
        total += sum(rows.nbytes for rows in getattr(layer, "compressed_states", {}).values())
        if getattr(layer, "keys", None) is not None:
            total += layer.keys.nbytes + layer.values.nbytes
            if length >= getattr(layer, "sliding_window", length + 1):
                assert layer.keys.shape[2] == layer.sliding_window - 1
                total += layer.keys[:, :, :1].nbytes + layer.values[:, :, :1].nbytes
    return total


def _check_bytes(shape, model):
    for length in _LENGTHS:
        planned, real = shape.stock.kv_bytes(length), kv_bytes(model, length)
        assert planned == real, f"from {shape.source}, {length} tokens take {planned} B, not {real}"


def _checked_stated_plan(saved, model):
    try:
        shape = stated_shape(saved, element_bytes=4)
    except ValueError:
        return False
    _check_bytes(shape, model)
    return True


def plan_of(config, model, refusal):
    """Whether plan takes the config: ALWAYS, WITH_TRANSFORMERS or NEVER.

    Raises unless each plan has the real bytes and weights, and foresees the TideCache's `refusal`.
    """
    saved = Config(json.loads(config.to_json_string()))
    is_stated = _checked_stated_plan(saved, model)
    try:
        shape = shape_of(saved, "f32")
    except ValueError as error:
        assert not is_stated, f"it is planned without transformers, but with it: {error}"
        return NEVER
    assert shape.source == "transformers"
    _check_bytes(shape, model)
    foreseen = shape.refusal and reason_in(shape.refusal)
    if type(model) is text_model_class(config):
        assert sum(part.stored for part in shape.matrices) == model.num_parameters()
    elif foreseen is None:  # A plan is of the text model, and what holds that may be refused.
        foreseen = refusal
    assert foreseen == refusal, f"plan foresees {foreseen!r}, but the refusal is {refusal!r}"
    return ALWAYS if is_stated else WITH_TRANSFORMERS
