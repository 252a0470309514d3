"""Cuts the pass in which `generate` reads a prompt into chunks, where that changes no result.

The activations of a long pass take far more memory than a compressed cache does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvtide.hf._arguments import is_set
from kvtide.hf._routed import RoutedCache

_CPU_TOKENS, _GPU_TOKENS = 128, 1024
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
# The dimension along which each of these runs over the new tokens.
_BY_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1} | dict.fromkeys(
    _TOKEN_TYPES, -1
)
_OTHERS = ("attention_mask", "cache", "past_key_values", "use_cache", "return_dict")
_OUTPUTS = ("output_hidden_states", "output_router_logits")
# In transformers, their recurrent layers start from nothing in any pass of several tokens.
_FORGETFUL = ("jamba", "zamba", "recurrent_gemma")
_READ_WHOLE = ("kosmos-2.5",)  # A padded batch in chunks gives it other logits.


def default_tokens(device: torch.device) -> int:
    return _CPU_TOKENS if device.type == "cpu" else _GPU_TOKENS


def takes_chunks(config: Any) -> bool:
    """Whether the model can go on with several tokens at once."""
    return config.model_type not in _FORGETFUL


def is_only_text(inputs: Mapping[str, Any]) -> bool:
    """Whether the pass has no image, sound or other input that belongs to the prompt as a whole."""
    known = (*_BY_TOKEN, *_OTHERS, *_OUTPUTS, "logits_to_keep")
    others = (value for name, value in inputs.items() if name not in known)
    types = (inputs.get(name) for name in _TOKEN_TYPES)
    return not any(is_set(x) and not (isinstance(x, dict) and not x) for x in others) and not any(
        x is not None and x.any() for x in types
    )


def _ropes(config: Any) -> list[Mapping[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(part for part in rope.values() if isinstance(part, Mapping))]


def short_rope_tokens(config: Any) -> int | None:
    """A pass that goes beyond so many positions uses the model's long RoPE for all its tokens."""
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
    return None


def outgrows_short_rope(config: Any, held: int, tokens: int) -> bool:
    """Whether the keys of `held` tokens are of no use to a text of `tokens`."""
    short = short_rope_tokens(config)
    return short is not None and held <= short < tokens


def pass_ends(config: Any, held: int, tokens: int, size: int) -> list[int]:
    """What a cache holds after each pass that takes it from `held` tokens to `tokens`.

    A pass has `size` tokens, but for the models that would then give other logits than in one pass.
    """
    first = held + size
    if not takes_chunks(config):
        first, size = held + 1 if held else tokens, 1
    elif outgrows_short_rope(config, held, tokens):
        first = max(first, (short_rope_tokens(config) or 0) + 1)
    return [*range(first, tokens, size), tokens] if held < tokens else []


def _least_first(cache: RoutedCache, inputs: Mapping[str, Any], new: int) -> int:
    """The fewest tokens that the first chunk may have."""
    config, held, least = cache._served.text_config, cache.get_seq_length(), 1
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if positions is None:
        positions = torch.arange(held, held + new)
    furthest = positions.reshape(-1, new).amax(0)
    is_dynamic = any("dynamic" in str(rope.get("rope_type")) for rope in _ropes(config))
    if is_dynamic and furthest.max() >= config.max_position_embeddings:
        return new  # The frequencies then depend on where the pass ends.
    if (short := short_rope_tokens(config)) and len(beyond := (furthest >= short).nonzero()):
        least = int(beyond[0]) + 1
    # Recurrent layers may heed the mask only in their first pass.
    if cache._side.recurrent and mask is not None:
        padded = (mask[:, held:] == 0).any(0).nonzero()
        least = max(least, int(padded[-1]) + 2 if len(padded) else 1)
    return least


def _new_tokens(inputs: Mapping[str, Any]) -> int:
    given = (inputs.get(name) for name in ("input_ids", "inputs_embeds"))
    return next((int(x.shape[1]) for x in given if x is not None), 0)


def _can_cut(cache: RoutedCache, inputs: Mapping[str, Any], new: int) -> bool:
    keep, mask = inputs.get("logits_to_keep"), inputs.get("attention_mask")
    configs = cache._served.configs
    return (
        isinstance(keep, int)
        and keep > 0
        and takes_chunks(cache._served.text_config)
        and cache._served.model.config.model_type not in _READ_WHOLE
        and not any(inputs.get(x) or any(getattr(c, x, None) for c in configs) for x in _OUTPUTS)
        and (mask is None or getattr(mask, "shape", ())[1:] == (cache.get_seq_length() + new,))
        and all(inputs[x].shape[d] == new for x, d in _BY_TOKEN.items() if is_set(inputs.get(x)))
        and is_only_text(inputs)
    )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cuts(cache: RoutedCache, inputs: Mapping[str, Any], size: int) -> list[int]:
    """Where, among the new tokens, each chunk after the first begins.

    They are counted back from the end, so that a row's chunks do not depend on the padding before
    it, and the last chunk has every token whose logits are wanted.
    """
    new = _new_tokens(inputs)
    if new <= size or not _can_cut(cache, inputs, new):
        return []
    last = new - max(size, inputs["logits_to_keep"])
    return sorted(range(last, _least_first(cache, inputs, new) - 1, -size))


def chunks(inputs: Mapping[str, Any], starts: list[int]) -> Iterator[dict[str, Any]]:
    """The inputs of each pass. Only the last one's output is the whole's."""
    new = _new_tokens(inputs)
    for start, end in zip([0, *starts], [*starts, new], strict=True):
        chunk = dict(inputs)
        for name, dimension in _BY_TOKEN.items():
            if is_set(inputs.get(name)):
                chunk[name] = inputs[name].narrow(dimension, start, end - start).contiguous()
        if (mask := inputs.get("attention_mask")) is not None:
            chunk["attention_mask"] = mask[:, : mask.shape[1] - new + end]
        yield chunk if end == new else chunk | {"logits_to_keep": 1}
