"""A channel to a sidecar, and the lease of one session on it."""

import collections
import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from kvtide._text import read_text
from kvtide.client._protocol import MAX_MESSAGE_BYTES, LostError, pb, stubs, translated

_LAST_ROUND = 2**64 - 1
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    # A restarted server is found at once, and not after a back-off shared with other channels.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


def default_address() -> str:
    folder = os.environ.get("XDG_RUNTIME_DIR") or f"/tmp/kvtide-{os.getuid()}"
    return f"unix:{folder}/kvtide.sock"


def socket_path(address: str) -> str | None:
    if not address.startswith("unix:"):
        return None
    return address.removeprefix("unix:").removeprefix("//")


def is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return socket_path(address) is not None or host == "localhost"


def _open_channel(address: str, ca_file: str | Path | None, timeout: float) -> grpc.Channel:
    options = [*_CHANNEL_OPTIONS, ("grpc.keepalive_timeout_ms", int(min(timeout, 1e6) * 1000) + 1)]
    if (path := socket_path(address)) is not None:
        if not Path(path).exists():
            raise ConnectionError(f"nothing listens at {address}; start kvtide serve")
        if Path(path).stat().st_uid not in (os.getuid(), 0) and os.getuid() != 0:
            raise PermissionError(f"{address} belongs to another user")
    if path is not None or (ca_file is None and is_local(address)):
        return grpc.insecure_channel(address, options)
    roots = None if ca_file is None else read_text(Path(ca_file)).encode()
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(roots), options)


class Connection:
    def __init__(
        self, address: str, token: str | None, ca_file: str | Path | None, timeout: float
    ) -> None:
        self.address = address
        self.timeout = timeout
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        # The sequences of caches that were collected. No call is safe in a finalizer.
        self.abandoned: collections.deque[int] = collections.deque()
        self._process = os.getpid()
        self._closed = threading.Event()
        self._releasing = threading.Lock()
        self._channel = _open_channel(address, ca_file, timeout)
        self.stubs = stubs(self._channel)
        try:
            with self.translating():
                lease = self.stubs["OpenSession"](pb.Nothing(), min(timeout, 5), self.metadata)
        except BaseException:
            self._channel.close()
            raise
        self.session, self.kernels = lease.session, str(lease.kernels)
        self._renewer = threading.Thread(
            target=self._renew, args=[lease.lease_ms / 4000], daemon=True
        )
        self._renewer.start()

    @property
    def inherited(self) -> bool:
        """Whether this process is a fork of the one that connected."""
        return os.getpid() != self._process

    def check_usable(self) -> None:
        if self.inherited:
            raise ValueError(
                "this process inherited the client through fork(), and its session is the "
                "parent's; connect again here"
            )
        if self._closed.is_set():
            raise ValueError("the client is closed")

    def closed_within(self, seconds: float) -> bool:
        return self._closed.wait(seconds)

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        self.check_usable()
        try:
            yield
        except grpc.RpcError as error:
            raise translated(error, self.address) from None

    def call(self, name: str, request: Any) -> Any:
        with self.translating():
            return self.stubs[name](request, self.timeout, self.metadata)

    def post(self, descriptor: int) -> Any:
        """Sends a descriptor, and gives its Ticket. If that fails, the ticket's call says why."""
        ticket = os.urandom(16)
        with (
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
            contextlib.suppress(ConnectionError, FileNotFoundError, TimeoutError),
        ):
            sender.settimeout(min(self.timeout / 8, 5))
            sender.connect(f"{socket_path(self.address)}.fd")
            socket.send_fds(sender, [ticket], [descriptor])
        return pb.Ticket(session=self.session, ticket=ticket)

    def release_abandoned(self) -> None:
        self.check_usable()
        with self._releasing:
            while self.abandoned:
                number = self.abandoned[0]
                handle = pb.Handle(session=self.session, sequence=number, round=_LAST_ROUND)
                with contextlib.suppress(LookupError):
                    self.call("Release", handle)
                self.abandoned.popleft()

    def close(self) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            self.stubs["CloseSession"](self.session, 2, self.metadata)
        self._closed.set()
        self._channel.close()

    def _renew(self, seconds: float) -> None:
        while not self.closed_within(seconds):
            try:
                self.call("KeepAlive", self.session)
                self.release_abandoned()
            except (LostError, LookupError, ValueError):
                return  # The next call of the user's says so.
            except (OSError, MemoryError):
                continue
