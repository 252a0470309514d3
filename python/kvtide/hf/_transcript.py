"""The token ids that a cache has read, by which it tells a later turn from an edited prompt."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

UNKNOWN = -1  # Given as an embedding, or read before a snapshot that has no ids.


def _no_ids() -> torch.Tensor:
    return torch.empty(1, 0, dtype=torch.int32)


@dataclasses.dataclass
class Transcript:
    """It may be longer or shorter than the cache, so each call says how many columns that has.

    Attributes:
        ids: [rows, columns], padding included. It is replaced and never changed.
        answer_start: The column from which all is the model's own last answer, if any is.
        is_only_text: Whether the ids are all that the model was given.
    """

    ids: torch.Tensor = dataclasses.field(default_factory=_no_ids)
    answer_start: int | None = None
    is_only_text: bool = True

    def first(self, columns: int) -> torch.Tensor:
        if columns <= self.ids.shape[1]:
            return self.ids[:, :columns]
        return torch.nn.functional.pad(self.ids, (0, columns - self.ids.shape[1]), value=UNKNOWN)

    def keep(self, columns: int) -> None:
        self.ids = self.first(columns) if columns else _no_ids()

    def add(self, ids: torch.Tensor) -> None:
        """A single row becomes as many as `ids` has."""
        old = self.ids if len(self.ids) == len(ids) else self.ids[:1].expand(len(ids), -1)
        self.ids = torch.cat([old.to(ids.device), ids.int()], 1)

    def select(self, indices: Sequence[int]) -> None:
        if len(self.ids) > 1:
            self.ids = self.ids[list(indices)]

    def first_change(
        self, ids: torch.Tensor, mask: torch.Tensor | None, columns: int
    ) -> int | None:
        """The first column in which some row of a whole text is not what was read."""
        if ids.ndim != 2 or len(self.ids) not in (1, len(ids)):
            return None
        read = self.first(min(columns, ids.shape[1])).to(ids.device)
        changed = (read != UNKNOWN) & (read != ids[:, : read.shape[1]])
        if mask is not None:
            changed &= mask[:, : read.shape[1]].to(ids.device, torch.bool)
        found = changed.any(0).nonzero()
        return int(found[0]) if len(found) else None

    def facts(self, columns: int) -> dict[str, Any]:
        """Of a single row, for a snapshot."""
        return vars(self) | {"ids": self.first(columns)[0].tolist()}

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any] | None) -> "Transcript":
        if facts is None:
            return cls(is_only_text=False)
        ids, start = torch.tensor([facts["ids"]], dtype=torch.int32), facts["answer_start"]
        return cls(ids, None if start is None else int(start), bool(facts["is_only_text"]))
