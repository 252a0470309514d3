"""Collects an answer from `generate`, and hands on its text as it comes."""

from collections.abc import Callable, Sequence

import torch


class Streamer:
    """`text` is what has been handed on so far."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], on_text: Callable[[str], object] | None
    ) -> None:
        self.text = ""
        self._decode, self._on_text = decode, on_text
        self._tokens: list[int] | None = None

    def put(self, tokens: torch.Tensor) -> None:
        if self._tokens is None:  # The prompt comes first.
            self._tokens = []
            return
        self._tokens += tokens.flatten().tolist()
        # A character may take several tokens. Until it is whole, it may spoil those before it too.
        if not (text := self._decode(self._tokens)).endswith("\N{REPLACEMENT CHARACTER}"):
            self._advance(text)

    def end(self) -> None:
        self._advance(self._decode(self._tokens or []))

    def _advance(self, text: str) -> None:
        new, self.text = text[len(self.text) :], text
        if new and self._on_text is not None:
            self._on_text(new)
