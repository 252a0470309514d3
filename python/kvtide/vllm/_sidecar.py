"""Calls to a sidecar's store. They run on threads, so that none stalls the engine."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from kvtide.client import Client, connect

_TIMEOUT_SECONDS = 20
_REST_SECONDS = 5  # After a call has not got through, the others fail at once for so long.
_logger = logging.getLogger("vllm.kvtide")
_Result = TypeVar("_Result")


class Sidecar:
    def __init__(self, address: str, threads: int) -> None:
        self._address = address
        self._threads = ThreadPoolExecutor(threads, "kvtide")
        self._rests_until = 0.0

    def submit(self, what: str, call: Callable[[Client], _Result]) -> "Future[_Result | None]":
        """The result is None if it fails, which is logged: "kvtide could not" and `what`."""
        return self._threads.submit(self._run, what, call)

    def close(self) -> None:
        self._threads.shutdown()

    def _run(self, what: str, call: Callable[[Client], _Result]) -> _Result | None:
        if time.monotonic() < self._rests_until:
            return None
        try:
            with connect(self._address, transport="inline", timeout=_TIMEOUT_SECONDS) as client:
                return call(client)
        # The last two are for a note that another program wrote.
        except (OSError, MemoryError, ValueError, LookupError, TypeError) as error:
            _logger.warning("kvtide could not %s: %s", what, error)
            if isinstance(error, OSError):
                self._rests_until = time.monotonic() + _REST_SECONDS
            return None
