"""The architectures that do not run on text alone, with any cache, and the proof of that."""

from typing import NamedTuple

import pytest

from helpers import tokens
from tiny import tiny
from trial import feature_named, tide_cache


class Untested(NamedTuple):
    reason: str
    error: str  # A pattern in what the model raises.


_DRAFT = Untested(
    "it only drafts tokens for another model, from that model's keys and values", "shared_kv_states"
)
_IMAGE = Untested("it needs an image", "pixel_values|image_embeds")
_SOUND = Untested("it needs sound beside each token", "size of tensor|input_features")
_OMNI = Untested("it has no forward pass, but its thinker is served", "forward")
UNTESTED = {
    **dict.fromkeys(["gemma4_assistant", "gemma4_unified_assistant"], _DRAFT),
    **dict.fromkeys(["blip", "blip-2", "idefics", "instructblip", "instructblipvideo"], _IMAGE),
    "kosmos-2": _IMAGE,
    **dict.fromkeys(["kyutai_speech_to_text", "voxtral_realtime"], _SOUND),
    **dict.fromkeys(["qwen2_5_omni", "qwen3_omni_moe"], _OMNI),
}


def check_untestable(architecture):
    """Raises unless the model fails by itself as it is said to, and a TideCache refuses it."""
    model = tiny(architecture)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=UNTESTED[architecture].error):
        model(input_ids=tokens(4))
    with pytest.raises(ValueError, match="kvtide cannot serve") as refusal:
        tide_cache(model)
    feature_named(refusal.value)
