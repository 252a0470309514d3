"""What a saved conversation keeps in its snapshot's note; docs/chat.md gives the format."""

import dataclasses
import datetime
import json
from typing import Any

from kvtide._core import SnapshotError

_FORMAT, _VERSION = "kvtide-chat", 1
Message = dict[str, Any]


def check_messages(messages: Any) -> None:
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and isinstance(message.get("role"), str) for message in messages
    ):
        raise TypeError('messages must be a list of dicts like {"role": "user", "content": "Hi"}')


@dataclasses.dataclass(frozen=True)
class SavedChat:
    """`bytes_per_token` is the rate at which a budget that is a share grows, or else None."""

    messages: list[Message]
    system: str | None
    document: str | None
    template: dict[str, Any]
    bytes_per_token: float | None
    began: datetime.datetime | None

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"began": self.began and self.began.isoformat()}
        try:
            return json.dumps({"format": _FORMAT, "version": _VERSION} | fields).encode()
        except TypeError as error:
            raise ValueError(f"the messages and template must be JSON to save: {error}") from None

    @classmethod
    def from_bytes(cls, note: bytes) -> "SavedChat":
        try:
            fields = json.loads(note)
            kind, version = fields["format"], fields["version"]
        except (ValueError, LookupError, TypeError):
            kind = version = None
        if kind != _FORMAT:
            raise SnapshotError(
                "the snapshot is of a cache, with no messages; give a file that kvtide chat or "
                "Conversation.save wrote"
            )
        if version != _VERSION:
            raise SnapshotError(
                f"the saved conversation is of version {version}, but this kvtide reads "
                f"{_VERSION}; use a newer kvtide"
            )
        try:
            began = fields.get("began")
            fields["began"] = began and datetime.datetime.fromisoformat(began)
            saved = cls(*(fields[field.name] for field in dataclasses.fields(cls)))
            check_messages(saved.messages)
        except (LookupError, TypeError, ValueError) as error:
            raise SnapshotError("the saved conversation is damaged") from error
        return saved
