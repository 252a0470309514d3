"""Tries one architecture with a TideCache, against the stock cache."""

import copy
import re
import traceback
from pathlib import Path

import torch
import transformers

import kvtide
from helpers import left_pad, tokens
from kvtide.hf import TideCache
from kvtide.hf._hooks import cache_keyword
from tiny import WINDOW

# Chunks that end inside a window and span one, and then single tokens across the end of a chunk.
STEPS = [WINDOW - 5, WINDOW + 9, WINDOW - 7, *[1] * 5]
_NEW_TOKENS = 6
_TOLERANCE = 1e-3  # Of the logits' standard deviation.


@torch.no_grad()
def _logits(model, cache, ids, steps):
    inputs, logits = {cache_keyword(model): cache, "use_cache": True}, []
    for part in ids.split(steps, 1):
        if model.config.model_type == "recurrent_gemma":
            # Its stock cache always gives a length of 0, so only given positions are right.
            start = cache.layers[-1].get_seq_length()
            inputs["position_ids"] = start + torch.arange(part.shape[1])[None]
        logits.append(model(input_ids=part, **inputs).logits)
    return torch.cat(logits, 1)


@torch.no_grad()
def _generated_logits(model, cache):
    ids = left_pad([tokens(2 * WINDOW - 3, seed=1), tokens(WINDOW - 2, seed=2)])
    mask, inputs = (ids != 0).long(), {cache_keyword(model): cache, "use_cache": True}
    if model.config.model_type not in ("musicgen_decoder", "musicgen_melody_decoder", "vibevoice"):
        inputs |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        inputs |= {"pad_token_id": 0, "eos_token_id": None, "max_new_tokens": _NEW_TOKENS}
        return torch.stack(model.generate(ids, attention_mask=mask, **inputs).logits)
    # MusicGen's own generate drops all of a prompt but its last token, whatever the cache, and
    # VibeVoice's makes sound, with diffusers.
    logits = []
    for _ in range(_NEW_TOKENS):
        logits.append(model(input_ids=ids, attention_mask=mask, **inputs).logits[:, -1])
        ids = logits[-1].argmax(-1, keepdim=True)
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
    return torch.stack(logits)


def _distance(logits, stock):
    return ((logits - stock).abs().max() / stock.std()).item()


def _check_same(what, logits, stock):
    distance = _distance(logits, stock)
    assert distance < _TOLERANCE, f"the logits of {what} differ by {distance:.1g} deviations"


def _stock_cache(model):
    return transformers.DynamicCache(config=model.config)


def _check_that_attention_shows(model, cache):
    """Pairing any one layer's keys with the wrong values must move the logits."""

    def step(cache):
        # A step changes RecurrentGemma itself, which has its state in its modules.
        is_changed = model.config.model_type == "recurrent_gemma"
        return _logits(copy.deepcopy(model) if is_changed else model, cache, tokens(1), 1)

    right = step(copy.deepcopy(cache))
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            wrong = copy.deepcopy(cache)
            wrong.layers[index].keys = layer.keys.flip(-2)
            moved = _distance(step(wrong), right)
            assert moved > 10 * _TOLERANCE, f"wrong keys in layer {index} show by only {moved:.1g}"


def tide_cache(model):
    return TideCache(model, "1GiB", hot_dtype="f32")


def _raised_by_kvtide(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        type(error) is ValueError and Path(kvtide.__file__).parent in Path(frame.filename).parents
    )


def feature_named(refusal):
    """The reason in a refusal. It must be in kvtide's words, and not those of what went wrong."""
    text, cause = str(refusal), refusal
    while cause is not None:
        quoted = str(cause) and str(cause) in text
        assert _raised_by_kvtide(cause) or not quoted, f"refused with a stray exception: {text}"
        cause = cause.__cause__ or cause.__context__
    return reason_in(text)


def reason_in(refusal):
    """Without the names and numbers that set one model's refusal apart from its like."""
    reason = re.sub(r"^kvtide cannot serve \w+: |; use the stock cache$", "", refusal)
    return re.sub(r"\b(its )?layer \d+", "a layer", reason)


def refusal_of(model):
    """None if a TideCache gives the stock cache's logits; else the feature that it refuses.

    Raises if the logits differ, or if the refusal names no feature.
    """
    served = copy.deepcopy(model)  # A TideCache changes its model's attention function.
    try:
        cache = tide_cache(served)
    except ValueError as refusal:
        feature = feature_named(refusal)
        if model.config.is_encoder_decoder:
            assert feature == "it is an encoder-decoder model", f"its refusal is {feature!r}"
        assert "input_ids alone" not in feature, "mend its tiny config, or list it as untested"
        return feature
    assert not model.config.is_encoder_decoder, "an encoder-decoder model is not refused"
    ids, stock = tokens(sum(STEPS)), _stock_cache(model)
    _check_same(
        "a prompt and single tokens",
        _logits(served, cache, ids, STEPS),
        _logits(model, stock, ids, STEPS),
    )
    _check_that_attention_shows(model, stock)
    _check_same(
        "padded generation",
        _generated_logits(served, tide_cache(served)),
        # With the stock cache, some multimodal models keep the positions of this batch.
        _generated_logits(copy.deepcopy(model), _stock_cache(model)),
    )
    return None
