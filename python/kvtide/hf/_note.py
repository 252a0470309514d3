"""What a TideCache writes as a snapshot's note; docs/transformers.md gives its format."""

import dataclasses
import json
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch

from kvtide._core import SnapshotError
from kvtide._notes import HEAD, MAGIC, VERSION
from kvtide.hf._transcript import Transcript


def _tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


@dataclasses.dataclass(frozen=True)
class Note:
    """The caller's `own` bytes, the model's `traits`, and the side `state` after `tokens`."""

    own: bytes
    traits: dict[str, Any] = dataclasses.field(default_factory=dict)
    tokens: int = 0
    state: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    transcript: Transcript = dataclasses.field(default_factory=lambda: Transcript.from_facts(None))

    def to_bytes(self) -> bytes:
        if not isinstance(self.own, bytes):
            raise TypeError(f"note is a {type(self.own).__name__}, but must be bytes")
        read = self.transcript.facts(self.tokens)
        facts = json.dumps({"tokens": self.tokens, "model": self.traits, "read": read}).encode()
        tensors = {name: x.detach().cpu().contiguous() for name, x in self.state.items()}
        tensors |= {"note": _tensor(self.own), "facts": _tensor(facts)}
        return HEAD.pack(MAGIC, VERSION) + safetensors.torch.save(tensors)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Note":
        """One that a TideCache did not write, or an earlier one did, is all the caller's own."""
        if len(data) < HEAD.size or not data.startswith(MAGIC):
            return cls(data)
        if (version := HEAD.unpack_from(data)[1]) != VERSION:
            raise SnapshotError(
                f"the snapshot's TideCache state is of version {version}, but this kvtide reads "
                f"{VERSION}; use a newer kvtide"
            )
        try:
            tensors = safetensors.torch.load(data[HEAD.size :])
            own, text = (tensors.pop(name).numpy().tobytes() for name in ("note", "facts"))
            facts = json.loads(text)
            traits, read = dict(facts["model"]), Transcript.from_facts(facts.get("read"))
            return cls(own, traits, int(facts["tokens"]), tensors, read)
        except (
            safetensors.SafetensorError,
            LookupError,
            TypeError,
            ValueError,
            RuntimeError,
        ) as error:
            raise SnapshotError("the snapshot's TideCache state is damaged") from error
