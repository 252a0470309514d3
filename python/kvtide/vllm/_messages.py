"""What the scheduler and the workers tell each other at each step.

A *checkpoint* is an idle cache, from which later requests start. The scheduler numbers them.
"""

import dataclasses
import enum
from typing import NamedTuple


class Start(NamedTuple):
    """Gives a request a cache with its first `tokens`, from a checkpoint or from snapshots."""

    request: str
    tokens: int = 0
    checkpoint: int | None = None
    snapshots: list[bytes] | None = None  # For each rank.


class Keep(NamedTuple):
    """Makes a checkpoint of a request's first `tokens`. If `ends`, the request gives its own up."""

    request: str
    tokens: int
    checkpoint: int
    ends: bool


class Release(NamedTuple):
    request: str


class Park(NamedTuple):
    """Sends a checkpoint to the sidecar."""

    checkpoint: int
    name: str
    note: bytes


class Drop(NamedTuple):
    checkpoint: int


Order = Start | Keep | Release | Park | Drop


class Fault(enum.Enum):
    STALE = enum.auto()  # Its tokens must be read again.
    CROWDED = enum.auto()  # The same, once other requests have left room.
    FATAL = enum.auto()


class Failure(NamedTuple):
    """The request has lost its cache, and the step's output for it is meaningless."""

    request: str
    fault: Fault
    cause: str


@dataclasses.dataclass
class Report:
    failures: list[Failure] = dataclasses.field(default_factory=list)
    dropped: list[int] = dataclasses.field(default_factory=list)  # Unasked, or never made.
    parked: list[tuple[int, bool]] = dataclasses.field(default_factory=list)  # With the success.
    new_weights: bool = False

    def aggregate(self, other: "Report") -> "Report":
        """vLLM joins the ranks' reports with this."""
        return Report(
            self.failures + other.failures,
            self.dropped + other.dropped,
            self.parked + other.parked,
            self.new_weights or other.new_weights,
        )
