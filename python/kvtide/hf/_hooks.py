"""How a model's attention reaches a cache that does the attending itself.

transformers never shows the cache to the attention function. So an `AttendingLayer` tags the keys
that it hands on, and the function registered here reads the tag. Likewise it tags the length that
it gives for the mask, and gets a `Mask` in place of a queries-by-keys tensor. Untagged calls go to
the model's earlier implementation, so the model still works with other caches.
"""

import abc
import dataclasses
import functools
import inspect
import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.cache_utils import CacheLayerMixin

from kvtide.hf._padding import would_wait

_TAG = "_kvtide_layer"


class _TaggedLength(int):
    pass


@dataclasses.dataclass(frozen=True)
class Mask:
    """A causal mask.

    Attributes:
        real: [batch, new tokens], False at padding; None if there is no padding.
        unread: The same for a single token on a GPU, in place of `real`. It is not yet known
            whether any is padding.
    """

    real: torch.Tensor | None
    sliding_window: int | None
    unread: torch.Tensor | None = None


@dataclasses.dataclass
class Handover:
    """Shared by the layers of a cache, to notice a model that attends in some other way."""

    awaits_attention: bool = False


class AttendingLayer(CacheLayerMixin, abc.ABC):
    """A cache layer that keeps no tensors, and is called to attend after each update."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, handover: Handover) -> None:
        super().__init__()
        self.handover = handover

    @abc.abstractmethod
    def get_seq_length(self) -> int:
        """The tokens seen, padding included, and never the tokens kept."""

    @abc.abstractmethod
    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, **kwargs: Any
    ) -> torch.Tensor:
        """Takes [batch, heads, tokens, dim] and gives [batch, tokens, heads, dim]."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.handover.awaits_attention:
            raise RuntimeError(
                "the model cached keys but did not attend through kvtide, so its output would "
                "be wrong; use a TideCache only with the model that it was made for, and do not "
                "change that model's attention implementation afterwards"
            )
        self.handover.awaits_attention = True
        setattr(key_states, _TAG, self)
        return key_states, value_states

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """There is nothing to allocate."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return _TaggedLength(self.get_seq_length() + query_length), 0

    def reset(self) -> None:
        self.handover.awaits_attention = False

    def get_max_length(self) -> int:
        return -1


def _attention(
    fallback: str,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> Any:
    layer = getattr(key, _TAG, None)
    if layer is not None:
        layer.handover.awaits_attention = False
        return layer.attend(query, key, value, attention_mask, **kwargs), None
    if isinstance(attention_mask, Mask):
        raise ValueError("it changes its keys after caching them, as latent attention does")
    if fallback == "eager":
        stock = sys.modules[inspect.unwrap(type(module).forward).__module__].eager_attention_forward
    else:
        stock = AttentionInterface()[fallback]
    return stock(module, query, key, value, attention_mask, **kwargs)


def _looks_ahead(mask_function: Any, batch_size: int, first: int, end: int, device: Any) -> bool:
    rows = torch.arange(batch_size, device=device)[:, None]
    positions = torch.arange(first, end - 1, device=device)[None]
    return bool(mask_function(rows, rows * 0, positions, positions + 1).any())


def _mask(fallback: str, **kwargs: Any) -> Any:
    end = kwargs["kv_length"]
    if not isinstance(end, _TaggedLength):
        return AttentionMaskInterface()[fallback](**kwargs)
    new = kwargs["q_length"]
    if kwargs.get("use_vmap") or (
        new > 1
        and _looks_ahead(
            kwargs["mask_function"], kwargs["batch_size"], end - new, end, kwargs.get("device")
        )
    ):
        raise ValueError("the attention mask is not causal, and kvtide attends only causally")
    real = kwargs.get("attention_mask")
    if real is not None:
        if real.shape[-1] < end:
            raise ValueError(
                f"attention_mask covers {real.shape[-1]} tokens, but must cover the "
                f"{end - new} in the cache and the {new} new ones"
            )
        real = real[:, end - new : end]
        if new == 1 and would_wait(real):
            return Mask(None, kwargs.get("local_size"), real)
    return Mask(None if real is None or real.all() else real, kwargs.get("local_size"))


def select_attention(model: Any) -> None:
    """Makes the model attend through this module."""
    current = model.config._attn_implementation or "sdpa"
    if not current.startswith("kvtide_"):
        model.set_attn_implementation("kvtide_eager" if current == "eager" else "kvtide_sdpa")


def cache_keyword(model: Any) -> str:
    """The name under which this release of transformers takes a cache."""
    takes_cache = "cache" in inspect.signature(model.forward).parameters
    return "cache" if takes_cache else "past_key_values"


for _fallback in ("eager", "sdpa"):
    AttentionInterface.register(f"kvtide_{_fallback}", functools.partial(_attention, _fallback))
    AttentionMaskInterface.register(f"kvtide_{_fallback}", functools.partial(_mask, _fallback))
