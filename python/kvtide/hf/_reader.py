"""Brings a cache to any sequence of tokens, by going back and reading as little as it can."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kvtide._tokens import common_length
from kvtide.hf._cache import TideCache
from kvtide.hf._chunks import pass_ends

Progress = Callable[[int, int], None]
_STRIDE = 512  # Tokens between reports of progress. An interrupt loses no more than these.
_NEAR = 256  # Reading so many again is worth it, for a checkpoint that has lost nothing since.
_SINGLE = ("num_beams", "num_return_sequences")
_TOKENIZERS = {"tokenizer", "assistant_tokenizer"}  # Keywords that no signature shows.
_OWN = (
    {"max_length": "give max_new_tokens", "streamer": "give on_text"}
    | dict.fromkeys(["inputs", "input_ids", "inputs_embeds", "attention_mask"], "give messages")
    | dict.fromkeys(["cache", "past_key_values"], "it has its own")
)


def _seen(cache: TideCache) -> list[int]:
    return [] if cache._is_torn else list(cache._transcript.first(cache._route.columns)[0].tolist())


class Reader:
    """A cache, and checkpoints: forks of it that are never changed.

    It keeps no record of its own of what they have read, so no interrupt can make one wrong.
    """

    def __init__(self, cache: TideCache) -> None:
        self.cache = cache
        self._checkpoints: dict[str, TideCache] = {}

    @property
    def can_crop(self) -> bool:
        """Whether the cache can go back any distance with no checkpoint."""
        cache = self.cache
        slides = any(x.sliding_window or x.attention_chunk for x in cache._batch.layout.shapes)
        return not (slides or cache._side.recurrent or cache._served.slots)

    def fork(self) -> "Reader":
        if self.cache._is_torn:
            self.cache.reset()
        twin = copy.copy(self)
        twin.cache, twin._checkpoints = self.cache.fork(), dict(self._checkpoints)
        return twin

    def go_back(self, tokens: Sequence[int]) -> None:
        """Afterwards the cache has read a prefix of `tokens`, and nothing else."""
        kept = {n: c for n, c in self._checkpoints.items() if self._begins(tokens, _seen(c))}
        self._checkpoints = kept
        seen = _seen(self.cache)
        common = common_length(seen, tokens)
        if common == len(seen) and not self.cache._is_torn:
            return
        best = max(kept.values(), key=TideCache.get_seq_length, default=None)
        is_near = best is not None and common - best.get_seq_length() <= _NEAR
        if common and not is_near and self.cache._go_back(common):
            return
        if best is None:
            self.cache.reset()
        else:
            self.cache = best.fork()

    def read(
        self, tokens: Sequence[int], checkpoints: dict[str, int], progress: Progress | None
    ) -> None:
        """Reads the rest of `tokens`, and takes each checkpoint whose length it passes."""
        first = held = self.cache.get_seq_length()
        config = self.cache._served.text_config
        stops = {n for n in (*checkpoints.values(), len(tokens)) if first <= n <= len(tokens)}
        for stop in sorted(stops):
            for end in pass_ends(config, held, stop, _STRIDE):
                # `generate` knows each model's positions and masks, as a bare pass does not.
                self.generate(tokens[:end], max_new_tokens=1, do_sample=False)
                if progress is not None:
                    progress(end - first, len(tokens) - first)
            held = stop
            for name, length in checkpoints.items():
                if length == held > 0:
                    self._checkpoints[name] = self.cache.fork()

    def check(self, options: Mapping[str, Any]) -> None:
        """Refuses, before any text is read, the keywords that `generate` could not honour."""
        for name in _SINGLE:
            if options.get(name) not in (None, 1):
                raise ValueError(
                    f"{name} is {options[name]}, but a conversation has one answer; use fork"
                )
        if own := [name for name in _OWN if name in options]:
            raise TypeError(f"a conversation takes no {own[0]}; {_OWN[own[0]]}")
        model = self.cache._served.model
        known = {*vars(model.generation_config), *inspect.signature(model.generate).parameters}
        if unknown := options.keys() - known - self.cache._batch.layout.keywords - _TOKENIZERS:
            raise TypeError(f"{min(unknown)} is no keyword of generate; see GenerationConfig")

    def generate(self, tokens: Sequence[int], **options: Any) -> None:
        model = self.cache._served.model
        ids = torch.tensor([tokens], device=model.device)
        single = dict.fromkeys(_SINGLE, 1)
        if model.generation_config.pad_token_id is None:
            single["pad_token_id"] = 0  # One row is never padded, but transformers warns.
        mask = torch.ones_like(ids)
        model.generate(input_ids=ids, attention_mask=mask, cache=self.cache, **single | options)

    @staticmethod
    def _begins(tokens: Sequence[int], start: list[int]) -> bool:
        return list(tokens[: len(start)]) == start
