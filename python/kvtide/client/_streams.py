"""The two ways in which step requests reach the server. A broken one raises grpc.RpcError."""

import contextlib
import queue
import socket
from typing import Any

import grpc

from kvtide.client._connection import Connection
from kvtide.client._protocol import pb

_LENGTH_BYTES = 4


class GrpcStream:
    """The Step call."""

    def __init__(self, link: Connection) -> None:
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._responses = link.stubs["Step"](iter(self._requests.get, None), metadata=link.metadata)

    def exchange(self, request: Any) -> Any:
        self._requests.put(request)
        return next(self._responses)

    def cancel(self) -> None:
        """Ends a wait in `exchange`, from another thread."""
        self._responses.cancel()

    def close(self) -> None:
        self._requests.put(None)
        self.cancel()


class SocketStream:
    """The StepOverSocket call, which wakes none of gRPC's threads for a step."""

    def __init__(self, link: Connection) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(None)
        with theirs:
            request = link.post(theirs.fileno())
        self._call = link.stubs["StepOverSocket"].future(request, metadata=link.metadata)
        self._call.add_done_callback(self._hang_up)

    def exchange(self, request: Any) -> Any:
        body = request.SerializeToString()
        with contextlib.suppress(ConnectionError):
            self._socket.sendall(len(body).to_bytes(_LENGTH_BYTES, "little") + body)
            length = int.from_bytes(self._receive(_LENGTH_BYTES), "little")
            return pb.StepResponse.FromString(self._receive(length))
        # Its status tells why.
        with contextlib.suppress(grpc.FutureCancelledError):
            self._call.result()
        raise ConnectionError("the server has closed the step socket")

    def cancel(self) -> None:
        self._call.cancel()
        self._hang_up(None)

    def close(self) -> None:
        self._call.cancel()
        self._socket.close()

    def _receive(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise ConnectionError
            data += more
        return data

    def _hang_up(self, _: object) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
