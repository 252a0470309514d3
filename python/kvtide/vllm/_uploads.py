"""A worker's checkpoints on their way to the sidecar."""

import contextlib
import threading
from concurrent.futures import Future

from kvtide import _core
from kvtide.client import Client
from kvtide.vllm._messages import Park
from kvtide.vllm._sidecar import Sidecar

_MOST_WAITING_BYTES = 2 << 30


class _Parcel:
    """A cache that is saved when its turn comes, or sooner if its memory is wanted."""

    def __init__(self, cache: _core.Cache, note: bytes) -> None:
        self._lock = threading.Lock()
        self._cache: _core.Cache | None = cache
        self._note = note
        self.snapshot = b""

    def pack(self) -> bytes:
        with self._lock:
            cache, self._cache = self._cache, None
            if cache is not None:
                self.snapshot = _core.save(cache, self._note)
            return self.snapshot


class Uploads:
    def __init__(self, address: str, rank: int) -> None:
        self._sidecar = Sidecar(address, 1)
        self._rank = rank
        self._pending: dict[int, tuple[_Parcel, Future[bool | None]]] = {}

    def begin(self, order: Park, cache: _core.Cache) -> None:
        parcel = _Parcel(cache, order.note)

        def send(client: Client) -> bool:
            client.import_snapshot(f"{order.name}-{self._rank}", parcel.pack(), expendable=True)
            return True

        self._pending[order.checkpoint] = parcel, self._sidecar.submit("park a checkpoint", send)

    def let_go(self, checkpoint: int) -> None:
        """After this, the checkpoint's cache may change. If too much is waiting, it is not sent."""
        if checkpoint not in self._pending:
            return
        parcel, upload = self._pending[checkpoint]
        waiting = sum(len(other.snapshot) for other, _ in self._pending.values())
        if not upload.done() and not (waiting > _MOST_WAITING_BYTES and upload.cancel()):
            with contextlib.suppress(ValueError, MemoryError):  # The upload then fails.
                parcel.pack()

    def take_ended(self) -> list[tuple[int, bool]]:
        """Checkpoints, each with whether the sidecar has it."""
        ended = [(key, upload) for key, (_, upload) in self._pending.items() if upload.done()]
        for checkpoint, _ in ended:
            del self._pending[checkpoint]
        return [(key, not upload.cancelled() and bool(upload.result())) for key, upload in ended]

    def close(self) -> None:
        self._sidecar.close()
