"""Ends a step's wait for a server that has fallen silent, or takes too long."""

import threading
import time
from collections.abc import Callable

import grpc

from kvtide.client._connection import Connection


class Watchdog:
    """A step may take long, so a slow one is not given up while the server answers other calls.

    Attributes:
        verdict: Why it ended the latest wait, if it did.
    """

    def __init__(self, link: Connection, step_timeout: float) -> None:
        self.verdict: str | None = None
        self._link = link
        self._step_timeout = step_timeout
        self._lock = threading.Lock()
        self._wait: tuple[float, Callable[[], object]] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def begin(self, cancel: Callable[[], object]) -> None:
        self.verdict, self._wait = None, (time.monotonic(), cancel)

    def end(self) -> None:
        with self._lock:
            self._wait = None

    def _watch(self) -> None:
        pause = min(self._link.timeout / 8, self._step_timeout / 8, 1)
        while not self._link.closed_within(pause):
            if (wait := self._wait) is None or (waited := time.monotonic() - wait[0]) < pause:
                continue
            verdict = self._judge(self._step_timeout - waited, self._link.timeout - 2 * pause)
            with self._lock:
                if verdict is not None and self._wait is wait:
                    self.verdict, self._wait = verdict, None
                    wait[1]()

    def _judge(self, seconds_left: float, patience: float) -> str | None:
        link = self._link
        if seconds_left <= 0:
            return f"the step has taken over step_timeout, {self._step_timeout:g} s"
        try:
            link.stubs["KeepAlive"](link.session, min(patience, seconds_left), link.metadata)
        except grpc.RpcError as error:
            if error.code().name == "DEADLINE_EXCEEDED" and patience <= seconds_left:
                return f"{link.address} has not answered within the timeout of {link.timeout:g} s"
        except ValueError:  # The channel has just been closed.
            pass
        return None
