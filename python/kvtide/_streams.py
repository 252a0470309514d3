"""Keeps a GPU's work on the caller's arrays in order with the libraries that own them."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from kvtide import _core
from kvtide._arrays import is_torch

_DLPACK_CUDA, _LEGACY_STREAM = 2, 1


def current_stream(array: Any) -> int:
    """torch's current stream for a tensor on a GPU; otherwise 0, the default stream."""
    if not (is_torch(array) and array.is_cuda):
        return 0
    import torch

    return int(torch.cuda.current_stream(array.device).cuda_stream)


def ready_on(stream: int, array: Any) -> Any:
    """Has another library's GPU array wait for the work that makes it, as DLPack provides."""
    if is_torch(array) or not hasattr(array, "__dlpack_device__"):
        return array
    if array.__dlpack_device__()[0] != _DLPACK_CUDA:
        return array
    return array.__dlpack__(stream=stream or _LEGACY_STREAM)


@contextlib.contextmanager
def in_turn_with_torch(stream: int, arrays: Sequence[Any]) -> Iterator[None]:
    """Work on `stream` comes after what torch has begun, and before what it begins later."""
    tensor = next((array for array in arrays if is_torch(array) and array.is_cuda), None)
    if tensor is None or current_stream(tensor) == stream:
        yield
        return
    import torch

    theirs = torch.cuda.current_stream(tensor.device)
    if stream in (0, _LEGACY_STREAM):
        ours = torch.cuda.default_stream(tensor.device)
    else:
        ours = torch.cuda.ExternalStream(stream, tensor.device)
    ours.wait_stream(theirs)
    try:
        yield
    finally:
        theirs.wait_stream(ours)


class ArraysInUse:
    """Keeps other libraries' arrays alive until the GPU has done with them.

    torch's need no keeping: it uses their memory again only for work that comes later.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held = collections.deque[tuple[int, list[Any]]]()

    def hold(self, pool: _core.Pool, arrays: Sequence[Any]) -> None:
        """For all the pool's work so far. It lets go of those whose work is done."""
        with self._lock:
            while self._held and pool.reached(self._held[0][0]):
                self._held.popleft()
            if others := [array for array in arrays if not is_torch(array)]:
                self._held.append((pool.mark(), others))
