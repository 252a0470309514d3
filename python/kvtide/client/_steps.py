"""Steps, and the shared memory that its tensors go through."""

import contextlib
import dataclasses
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from kvtide._core import BudgetError, new_sealed_memory
from kvtide.client._connection import Connection
from kvtide.client._protocol import MAX_MESSAGE_BYTES, error_for, pb, translated
from kvtide.client._streams import GrpcStream, SocketStream
from kvtide.client._watchdog import Watchdog

_LEAST_REGION_BYTES = 4 << 20
_ALIGNMENT = 64
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_PARTS = ("queries", "keys", "values", "output")


@dataclasses.dataclass
class Entry:
    sequence: int
    step: int
    round: int
    arrays: Sequence[Any]  # As in _PARTS.


def _as_numpy(name: str, array: Any) -> tuple[NDArray[Any], str]:
    """A view of the array, with integers standing for bfloat16, and its type's name."""
    if not hasattr(array, "__dlpack__"):
        raise TypeError(f"{name} is a {type(array).__name__}, but must be an array of floats")
    dtype = _DTYPES.get(str(array.dtype).removeprefix("torch."))
    if dtype is None:
        raise TypeError(f"{name} has dtype {array.dtype}; convert it to {', '.join(_DTYPES)}")
    if array.ndim != 3:
        raise ValueError(f"{name} has shape {array.shape}, but must be [tokens, heads, dim]")
    if not hasattr(array, "requires_grad"):
        return (array if isinstance(array, np.ndarray) else np.from_dlpack(array)), dtype
    if not array.is_cpu:
        raise ValueError(f"{name} is on device {array.device}, but a sidecar takes CPU arrays")
    if dtype == "bf16":
        import torch

        array = array.view(torch.int16)
    return array.numpy(), dtype


def _unsure(cause: object) -> ConnectionError:
    return ConnectionError(
        f"{cause}; the step was sent, and may have run. Once the server answers, stats() tells "
        "for good whether it did"
    )


@contextlib.contextmanager
def before_a_step() -> Iterator[None]:
    try:
        yield
    except ConnectionError as error:
        raise type(error)(f"{error}; the step did not run") from None


class Steps:
    """Not thread-safe."""

    def __init__(self, connection: Connection, shared: bool, step_timeout: float) -> None:
        self._connection = connection
        self._shared = shared
        self._region: mmap.mmap | None = None
        self._stream: GrpcStream | SocketStream | None = None
        if shared:
            self._attach(_LEAST_REGION_BYTES)
        self._watchdog = Watchdog(connection, step_timeout)

    def run(self, layer: int, entries: Sequence[Entry]) -> list[Exception | None]:
        """Fills each entry's output. If this raises, any entry may have been applied."""
        arrays = [list(map(_as_numpy, _PARTS, entry.arrays)) for entry in entries]
        size = sum(array.nbytes + _ALIGNMENT for four in arrays for array, _ in four)
        if self._shared and (self._region is None or size > len(self._region)):
            with before_a_step():
                self._attach(1 << size.bit_length())
        request = pb.StepRequest(session=self._connection.session, layer=layer)
        used = 0
        for entry, four in zip(entries, arrays, strict=True):
            message = request.entries.add(
                sequence=entry.sequence, step=entry.step, round=entry.round
            )
            for name, (array, dtype) in zip(_PARTS, four, strict=True):
                tensor = getattr(message, name)
                tensor.dtype, (tensor.tokens, tensor.heads, tensor.dim) = dtype, array.shape
                if self._shared:
                    tensor.offset = used
                    used += -(-array.nbytes // _ALIGNMENT) * _ALIGNMENT
                    if name != "output":
                        self._view(array, tensor.offset)[...] = array
                elif name != "output":
                    tensor.data = array.tobytes()
        if not self._shared and request.ByteSize() > MAX_MESSAGE_BYTES:
            raise ValueError(f"a step of {size} bytes is over the limit of 256 MiB; send less")

        errors: list[Exception | None] = []
        try:
            results = self._exchange(request).results
        except BaseException:
            # The server may yet write this step's output, so the next takes a new region.
            self.close()
            self._region = None
            raise
        for result, message, (*_, (out, _)) in zip(results, request.entries, arrays, strict=True):
            errors.append(error_for(result.code, result.message) if result.code else None)
            if result.code == 0 and self._shared:
                out[...] = self._view(out, message.output.offset)
            elif result.code == 0:
                out[...] = np.frombuffer(result.output, out.dtype).reshape(out.shape)
        return errors

    def close(self) -> None:
        """Ends the stream. The next step opens another."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _exchange(self, request: Any) -> Any:
        """A stream that breaks is opened again, once; the step numbers make that safe."""
        try:
            try:
                return self._exchange_once(request)
            except grpc.RpcError as error:
                if error.code().name not in ("UNAVAILABLE", "CANCELLED"):
                    raise
            self.close()
            self._await_server()
            return self._exchange_once(request)
        except grpc.RpcError as error:
            failure = translated(error, self._connection.address)
            raise (_unsure(failure) if type(failure) is ConnectionError else failure) from None

    def _exchange_once(self, request: Any) -> Any:
        if self._stream is None:
            self._connection.check_usable()
            self._stream = (SocketStream if self._shared else GrpcStream)(self._connection)
        self._watchdog.begin(self._stream.cancel)
        try:
            return self._stream.exchange(request)
        except (grpc.RpcError, ConnectionError) as error:
            if self._watchdog.verdict is None and isinstance(error, grpc.RpcError):
                raise
            raise _unsure(self._watchdog.verdict or error) from None
        finally:
            self._watchdog.end()

    def _await_server(self) -> None:
        link = self._connection
        link.check_usable()
        link.stubs["KeepAlive"](link.session, min(link.timeout, 5), link.metadata, None, True)

    def _view(self, like: NDArray[Any], offset: int) -> NDArray[Any]:
        return np.ndarray(like.shape, like.dtype, self._region, offset)

    def _attach(self, size: int) -> None:
        with contextlib.ExitStack() as stack:
            try:
                file = new_sealed_memory(size)
                stack.callback(os.close, file)
                region = mmap.mmap(file, size)
            except OSError as error:
                raise BudgetError(
                    f"cannot get {size} bytes of shared memory ({error.strerror}); send fewer "
                    'tokens at a time, or connect with transport="inline"'
                ) from None
            ticket = self._connection.post(file)
        self._region = None  # Should no answer come, the server may have either.
        self._connection.call("AttachMemory", ticket)
        self._region = region
