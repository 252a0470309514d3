"""Turns messages into token ids, by a tokenizer's chat template."""

import datetime
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jinja2

from kvtide._saved_chat import Message

_NOW = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


def _in_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_in_strings(key, change): _in_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_strings(item, change) for item in value]
    return value


class Template:
    """Gives what `apply_chat_template` does, but text that spells a special token stays text.

    A template that writes today's date gets that of `began`, so that the opening never changes.
    """

    def __init__(
        self, tokenizer: Any, options: Mapping[str, Any], began: datetime.datetime | None = None
    ) -> None:
        if not getattr(tokenizer, "chat_template", None):
            raise ValueError(
                "the tokenizer has no chat template; use a model that was trained to chat, whose "
                "name often ends in Instruct"
            )
        self.tokenizer, self.options = tokenizer, dict(options)
        self.began = began or datetime.datetime.now()
        source = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        self._source = _NOW.sub(lambda call: repr(self.began.strftime(call[2])), source)
        added = (token for token in tokenizer.added_tokens_decoder.values() if token.special)
        specials = sorted({*map(str, added), *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, specials)) or '(?!)'})")
        self._mark = uuid.uuid4().hex  # No text has it.

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Up to where the model's answer begins."""
        try:
            text = self.tokenizer.apply_chat_template(
                _in_strings(messages, self._hide),
                tokenize=False,
                add_generation_prompt=True,
                **_in_strings(self.options, self._hide) | {"chat_template": self._source},
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None
        tokens: list[int] = []
        pending = ""
        for part in self._special.split(text):  # Now only the template's own are left to split at.
            if self._mark in part:
                tokens += self._ids(pending) + self._ids(
                    self._show(part), split_special_tokens=True
                )
                pending = ""
            else:
                pending += part
        return tokens + self._ids(pending)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def _ids(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, **options))

    def _hide(self, text: str) -> str:
        return self._special.sub(lambda found: found[0].encode().hex().join([self._mark] * 2), text)

    def _show(self, text: str) -> str:
        hidden = f"{self._mark}([0-9a-f]+?){self._mark}"
        return re.sub(hidden, lambda found: bytes.fromhex(found[1]).decode(), text)
