"""Conversations in a sidecar's store. Each call has a thread, so none stalls the engine."""

import concurrent.futures
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from vllm.logger import init_logger

from kvtide import _core
from kvtide.client import connect

_TIMEOUT_SECONDS = 20
_FAILURES = (OSError, ValueError, LookupError, MemoryError)
_logger = init_logger("vllm.kvtide")


class Parked(NamedTuple):
    tokens: int
    snapshots: list[bytes]  # For each rank.


def key_for(*parts: Any) -> str:
    """A snapshot's name, less its rank."""
    return "vllm-" + hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def note_for(tokens: Sequence[int]) -> bytes:
    return json.dumps({"tokens": list(tokens)}).encode()


class SnapshotStore:
    def __init__(self, address: str) -> None:
        self._address = address
        self._threads = concurrent.futures.ThreadPoolExecutor(4, "kvtide")

    def put(self, key: str, rank: int, snapshot: bytes) -> "concurrent.futures.Future[None]":
        return self._threads.submit(self._put, f"{key}-{rank}", snapshot)

    def find(
        self, key: str, ranks: int, prompt: list[int]
    ) -> "concurrent.futures.Future[Parked | None]":
        """The conversation, if every rank has it and `prompt` extends its tokens."""
        return self._threads.submit(self._find, key, ranks, prompt)

    def close(self) -> None:
        self._threads.shutdown()

    def _put(self, name: str, snapshot: bytes) -> None:
        try:
            with connect(self._address, transport="inline", timeout=_TIMEOUT_SECONDS) as client:
                client.import_snapshot(name, snapshot)
        except _FAILURES as error:
            _logger.warning("kvtide could not park a conversation: %s", error)

    def _find(self, key: str, ranks: int, prompt: list[int]) -> Parked | None:
        try:
            with connect(self._address, transport="inline", timeout=_TIMEOUT_SECONDS) as client:
                snapshots = [client.export_snapshot(f"{key}-{rank}") for rank in range(ranks)]
            notes = {_core.read_note(snapshot) for snapshot in snapshots}
            count = len(json.loads(min(notes))["tokens"])
        except LookupError:
            return None
        except (*_FAILURES, TypeError) as error:
            _logger.warning("kvtide reads a conversation's prompt again: %s", error)
            return None
        extends = 0 < count < len(prompt) and notes == {note_for(prompt[:count])}
        return Parked(count, snapshots) if extends else None
