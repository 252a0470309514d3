"""Which arguments of a model's forward, and of its attention function, kvtide can honour."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

_PACKED = "describes packed sequences, and a cache holds one in each row; use a padded batch"
_REFUSED = {
    "output_attentions": "asks for attention weights, which kvtide never forms",
    "return_shared_kv_states": "asks for whole keys and values, which kvtide does not hold",
    "encoder_hidden_states": "asks for cross-attention, and kvtide attends only causally",
    **dict.fromkeys(
        ["cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"], _PACKED
    ),
}
# They reach the attention function on their way to somewhere else, or are checked elsewhere.
PASSING = frozenset(
    {
        *("cache_position", "position_ids", "use_cache", "return_dict", "logits_to_keep"),
        *("output_hidden_states", "output_router_logits", "tie_last_hidden_states"),
        *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
        *("token_type_ids", "mm_token_type_ids", "mm_encoder_outputs"),
        *("dropout", "is_causal", "s_aux"),
    }
)
NO_USE_CACHE = "use_cache=False contradicts the TideCache that was passed; leave out one of them"


def is_set(value: Any) -> bool:
    return value is not None and value is not False


def check_forward(arguments: Mapping[str, Any], config: Any) -> None:
    """Refuses before the model runs."""
    for name, cause in _REFUSED.items():
        value = arguments.get(name)
        if is_set(getattr(config, name, None) if value is None else value):
            raise ValueError(f"TideCache cannot honour {name}: it {cause}")
    if arguments.get("use_cache") is False:
        raise ValueError(NO_USE_CACHE)
    if arguments.get("is_causal") is False:
        raise ValueError("is_causal is False, but kvtide attends only causally")
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if isinstance(positions, torch.Tensor) and positions.ndim == 2 and positions.shape[1] > 1:
        later, earlier = positions[:, 1:], positions[:, :-1]
        again = (later < earlier) | ((later == 0) & (earlier == 0))
        if isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.shape[1] > later.shape[1]:
            real = mask[:, -positions.shape[1] :].to(positions.device, torch.bool)
            again = again & real[:, 1:] & real[:, :-1]
        if again.any():
            raise ValueError(f"position_ids starts again within a row, which {_PACKED}")


def check_keywords(
    keywords: Mapping[str, Any], surveyed: Mapping[str, Any], own: Collection[str]
) -> None:
    """Those of one call of the attention function, against what that layer passed in the survey."""
    if keywords.get("dropout"):
        raise ValueError("TideCache is for inference, but dropout is on; call model.eval()")
    for name, value in keywords.items():
        if name in surveyed:
            if isinstance(value, torch.Tensor) or value != surveyed[name]:
                raise ValueError(
                    f"attention is given {name}={value!r}, but had {surveyed[name]!r} when this "
                    "cache was made; make a new cache"
                )
        elif is_set(value) and name not in PASSING and name not in own:
            raise ValueError(
                f"the keyword {name} reaches the attention function, and kvtide does not know "
                "what it means; leave it out, or use the stock cache"
            )
