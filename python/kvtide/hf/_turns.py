"""Keeps a cache's transcript, and holds each call of `generate` to it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvtide.hf._chunks import is_only_text
from kvtide.hf._routed import RoutedCache

_MERGING_TOKENS = 8  # The last so many of a text may be encoded otherwise once more text follows.


@contextlib.contextmanager
def transcribing(cache: RoutedCache, arguments: Mapping[str, Any]) -> Iterator[None]:
    """Around one forward pass."""
    cache._check_idle()
    transcript, held, ids = cache._transcript, cache._route.columns, arguments.get("input_ids")
    transcript.keep(held)
    yield
    if not held:
        transcript.is_only_text = True
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        transcript.is_only_text = False
        return
    transcript.add(ids)
    if ids.shape[1] > 1 and not is_only_text(arguments):  # For one, that would wait for a GPU.
        transcript.is_only_text = False


def begin_turn(
    cache: RoutedCache, ids: torch.Tensor, inputs: Mapping[str, Any], mask_length: int | None
) -> None:
    """Raises if the prompt changes one that the cache has read.

    The model's own last answer may come back changed with no fault of the caller's: it may have
    been decoded and encoded again, or be the best of several beams. So that is read again, and
    so is the very end of a prefix.
    """
    cache._check_whole()
    transcript, mask = cache._transcript, inputs.get("attention_mask")
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        transcript.answer_start = embeddings.shape[1]
        return
    length = (mask_length or ids.shape[1]) if mask is None else mask.shape[-1]
    is_whole = length == ids.shape[1] and (mask is None or mask.ndim == 2)
    held = cache.get_seq_length()
    if is_whole and (change := transcript.first_change(ids, mask, held)) is not None:
        is_answer = transcript.answer_start is not None and change >= transcript.answer_start
        if not is_answer and held - change > _MERGING_TOKENS:
            raise ValueError(_edited(change, held))
        if not cache._go_back(change):
            if not transcript.is_only_text:
                raise ValueError(_edited(change, held))
            cache._forget()
    transcript.answer_start = length


def _edited(change: int, held: int) -> str:
    return (
        f"the input differs at token {change} from the {held} tokens that the cache has read; "
        f"first call cache.crop({change - held}) or cache.reset(), or use a fork from before "
        "then, or let kvtide.hf.Conversation go back for you"
    )
