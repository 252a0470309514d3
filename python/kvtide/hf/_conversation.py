"""A chat with a model, whose cache follows the messages."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from typing_extensions import Unpack

from kvtide._options import AMPLE, POOL_OPTIONS, SHARE_FLOOR_TOKENS, Options
from kvtide._saved_chat import Message, SavedChat, check_messages
from kvtide._tokens import common_length
from kvtide.hf._cache import TideCache
from kvtide.hf._reader import Progress, Reader
from kvtide.hf._streamer import Streamer
from kvtide.hf._template import Template

OnText = Callable[[str], object]
_MAX_NEW_TOKENS = 512
_PINNED_SHARE = 0.25  # The most of the budget that a pinned system prompt may take.
_LOAD_OPTIONS = (*POOL_OPTIONS, "backing", "model_id")


class Conversation:
    """Messages and a `TideCache`, which reads only what is new in them.

        chat = Conversation(model, tokenizer, document=text)
        chat.ask("Who wrote this?")

    The methods that answer take `on_text`, which is called with each piece of the answer as it
    comes, and any keywords of `model.generate`. If one is interrupted, the part of the answer that
    there is becomes a message; if there is none, the messages are as before.

    Args:
        model: As for `TideCache`.
        tokenizer: The model's, with a chat template.
        budget: As for `TideCache`, but with no `max_tokens` a share is of the conversation so far,
            counted as at least 2,048 tokens. So it grows with the conversation.
        system: The system prompt. It is pinned if it takes no more than a quarter of the budget.
        document: A text that goes before the first question. It and `system` are read here.
        template: Keywords for `apply_chat_template`, such as `tools`.
        progress: Is called, while text is read, with the tokens done and the tokens to do.
        probe: As for `TideCache`, and so are `**options`.

    Attributes:
        messages: Those so far, without `system` and `document`. The caller may change them.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        budget: str | int = "20%",
        *,
        system: str | None = None,
        document: str | None = None,
        template: Mapping[str, Any] | None = None,
        progress: Progress | None = None,
        probe: bool = True,
        **options: Unpack[Options],
    ) -> None:
        for name, text in (("system", system), ("document", document)):
            if not isinstance(text, str | None):
                raise TypeError(f"{name} is a {type(text).__name__}, but must be text")
        self.messages: list[Message] = []
        self._system, self._document, self._progress = system, document, progress
        self._template = Template(tokenizer, template or {})
        grows = str(budget).strip().endswith("%") and options.get("max_tokens") is None
        if grows:
            if "%" in str(options.get("backing_limit")):
                raise ValueError(
                    "backing_limit is a share, but the conversation has no fixed length; give a "
                    "size, or max_tokens, or leave it to grow with the budget"
                )
            options["max_tokens"] = SHARE_FLOOR_TOKENS
        self._reader = Reader(TideCache(model, budget, probe=probe, **options))
        budget_bytes = self.cache.stats().budget_bytes
        self._bytes_per_token = budget_bytes / SHARE_FLOOR_TOKENS if grows else None
        self._pinned, self._has_warned = 0, False
        if system or document or template:
            messages = self._whole([_question("?")])
            tokens = self._template.encode(messages)
            self._room_after(tokens)
            self._read(messages, tokens, self._start_of(0, messages, tokens, document))

    @property
    def cache(self) -> TideCache:
        """For inspection. Going back may put another in its place."""
        return self._reader.cache

    def reply(
        self, messages: Sequence[Message], *, on_text: OnText | None = None, **generation: Any
    ) -> str:
        """Answers the last of `messages`. They and the answer become the conversation's."""
        check_messages(messages := copy.deepcopy(list(messages)))
        if not messages or messages[-1]["role"] in ("assistant", "system"):
            raise ValueError(
                "there is nothing to answer; end the messages with a user's or a tool's"
            )
        self._reader.check(generation)
        whole = self._whole(messages)
        tokens = self._template.encode(whole)
        wanted = generation.pop("max_new_tokens", None)
        count = min(_MAX_NEW_TOKENS if wanted is None else wanted, self._room_after(tokens))
        self._read(whole, tokens, len(tokens) - 1)
        streamer = Streamer(self._template.decode, on_text)
        is_done = False
        try:
            self._reader.generate(tokens, max_new_tokens=count, streamer=streamer, **generation)
            is_done = True
        finally:
            if is_done or streamer.text:
                self.messages = [*messages, {"role": "assistant", "content": streamer.text}]
        return streamer.text

    def ask(self, text: str, *, on_text: OnText | None = None, **generation: Any) -> str:
        """Adds a user's message, and answers it."""
        return self.reply([*self.messages, _question(text)], on_text=on_text, **generation)

    def edit(
        self, text: str, turn: int = -1, *, on_text: OnText | None = None, **generation: Any
    ) -> str:
        """Replaces a user's message, drops all after it, and answers. `turn` indexes the user's."""
        earlier = self.messages[: self._index_of(turn)]
        return self.reply([*earlier, _question(text)], on_text=on_text, **generation)

    def regenerate(self, *, on_text: OnText | None = None, **generation: Any) -> str:
        """Replaces the last answer. With no sampling, expect the same one."""
        is_answered = self.messages and self.messages[-1]["role"] == "assistant"
        earlier = self.messages[:-1] if is_answered else self.messages
        return self.reply(earlier, on_text=on_text, **generation)

    def undo(self) -> None:
        """Drops the user's last message, and all after it."""
        self.messages = self.messages[: self._index_of(-1)]

    def fork(self) -> "Conversation":
        """A branch that goes on by itself, and shares pages with this one until they change."""
        twin = copy.copy(self)
        twin.messages, twin._reader = copy.deepcopy(self.messages), self._reader.fork()
        return twin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the messages and the cache to one file, whole or not at all."""
        check_messages(self.messages)
        opening = (self._system, self._document, self._template.options)
        note = SavedChat(
            self.messages, *opening, self._bytes_per_token, self._template.began
        ).to_bytes()
        # What was undone is left behind now, while there are checkpoints to go back to.
        is_answered = not self.messages or self.messages[-1]["role"] in ("assistant", "system")
        reader, next_turn = self._reader.fork(), self.messages + [_question("?")] * is_answered
        reader.go_back(self._template.encode(self._whole(next_turn)))
        reader.cache.save(path, note=note)

    @classmethod
    def load(
        cls,
        model: Any,
        tokenizer: Any,
        path: str | os.PathLike[str],
        *,
        progress: Progress | None = None,
        **options: Unpack[Options],
    ) -> "Conversation":
        """The conversation that was saved with this model, under its own budget.

        The options are `device`, `threads`, `kernels`, `backing` and `model_id`.
        """
        if fixed := [name for name in options if name not in _LOAD_OPTIONS]:
            raise TypeError(
                f"a saved conversation keeps its own {fixed[0]}; load takes only "
                + ", ".join(_LOAD_OPTIONS)
            )
        chat = cls(model, tokenizer, AMPLE, progress=progress, probe=False, **options)
        saved = SavedChat.from_bytes(chat.cache.load(path))
        chat.messages, chat._system, chat._document = saved.messages, saved.system, saved.document
        chat._template = Template(tokenizer, saved.template, saved.began)
        chat._bytes_per_token = saved.bytes_per_token
        return chat

    def _index_of(self, turn: int) -> int:
        asked = [i for i, message in enumerate(self.messages) if message["role"] == "user"]
        if not asked:
            raise ValueError("there is no question yet; ask one first")
        if not -len(asked) <= turn < len(asked):
            raise ValueError(f"turn is {turn}, but must be from {-len(asked)} to {len(asked) - 1}")
        return asked[turn]

    def _whole(self, messages: list[Message]) -> list[Message]:
        """With the system prompt, unless they have their own, and with the document."""
        whole = list(messages)
        if self._system and whole[0]["role"] != "system":
            whole.insert(0, {"role": "system", "content": self._system})
        if self._document:
            first = next((i for i, one in enumerate(whole) if one["role"] == "user"), None)
            if first is None or not isinstance(text := whole[first].get("content"), str):
                raise ValueError(
                    "the document goes before a user's first message; give one as text"
                )
            whole[first] = whole[first] | {"content": f"{self._document}\n\n{text}"}
        return whole

    def _room_after(self, tokens: list[int]) -> int:
        context = getattr(self.cache._served.text_config, "max_position_embeddings", None) or 2**31
        if len(tokens) >= context:
            raise ValueError(
                f"the conversation needs {len(tokens) + 1:,} positions, but the model has "
                f"{context:,}; shorten the document, or undo some turns"
            )
        return context - len(tokens)

    def _start_of(
        self, turn: int, messages: list[Message], tokens: list[int], document: str | None = None
    ) -> int:
        """How many of the tokens would stay if that message of the user's were another."""
        asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
        if not asked:
            return 0
        earlier, lead = messages[: asked[turn]], f"{document}\n\n" if document else ""
        others = (self._template.encode([*earlier, _question(lead + text)]) for text in "?A")
        common = min(common_length(tokens, other) for other in others)
        return max(0, common - 1)  # The last may merge with what follows.

    def _read(self, messages: list[Message], tokens: list[int], count: int) -> None:
        """Has the cache hold the first `count` of the messages' tokens."""
        has_system = messages[0]["role"] == "system" or "tools" in self._template.options
        checkpoints = {}
        if has_system or self._document:
            checkpoints["opening"] = self._start_of(0, messages, tokens, self._document)
        if not self._reader.can_crop:
            checkpoints["turn"] = self._start_of(-1, messages, tokens)
            if checkpoints["turn"] <= checkpoints.get("opening", 0):
                del checkpoints["turn"]
        self._reader.go_back(tokens[:count])
        if self._bytes_per_token is not None:
            budget = int(self._bytes_per_token * len(tokens))
            if budget > self.cache.stats().budget_bytes:
                self.cache.set_budget(budget)
        self._pin(self._start_of(0, messages, tokens) if has_system else 0, len(tokens))
        self._reader.read(tokens[:count], checkpoints, self._progress)

    def _pin(self, system_tokens: int, tokens: int) -> None:
        room = self.cache.stats().lossless_tokens
        count = system_tokens if system_tokens <= _PINNED_SHARE * room else 0
        if count < self._pinned:
            self.cache.unpin(0, self._pinned)
        self._pinned = 0
        if count:
            with contextlib.suppress(MemoryError):  # The caller's own pins may leave no room.
                self.cache.pin(0, count)
                self._pinned = count
        if self._pinned < system_tokens and 0 < room < tokens and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"the system prompt is not pinned, so the model may lose it: its {system_tokens:,} "
                f"tokens are over a quarter of the {room:,} that the budget can keep exact; raise "
                "the budget",
                stacklevel=4,
            )


def _question(text: str) -> Message:
    if not isinstance(text, str):
        raise TypeError(f"text is a {type(text).__name__}, but must be text; reply takes messages")
    if not text.strip():
        raise ValueError("the question is empty; give some text")
    return {"role": "user", "content": text}
