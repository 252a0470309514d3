"""The caller's arrays, as the library takes them."""

from typing import Any

import numpy as np


def _is_torch(array: Any) -> bool:
    return hasattr(array, "requires_grad")


def readable(array: Any) -> Any:
    """The array with a contiguous last axis, and no gradient."""
    if isinstance(array, np.ndarray):
        return array.copy() if array.ndim and array.strides[-1] != array.itemsize else array
    if _is_torch(array):
        array = array.detach() if array.requires_grad else array
        return array.contiguous() if array.ndim and array.stride(-1) != 1 else array
    return array


def output_for(queries: Any, value_dim: int, device: str) -> Any:
    shape = (*getattr(queries, "shape", ())[:2], value_dim)
    if _is_torch(queries):
        return queries.new_empty(shape)
    if device != "cpu" and not isinstance(queries, np.ndarray):
        raise TypeError(f"kvtide can make an array on {device} only for torch; pass out=")
    is_half = isinstance(queries, np.ndarray) and queries.dtype == np.float16
    return np.empty(shape, np.float16 if is_half else np.float32)


def current_stream(array: Any) -> int:
    """torch's current stream for a tensor on a GPU; otherwise 0, the default stream."""
    if not (_is_torch(array) and array.is_cuda):
        return 0
    import torch

    return int(torch.cuda.current_stream(array.device).cuda_stream)


def ready_on(stream: int, array: Any) -> Any:
    """Has another library's GPU array wait for the work that makes it, as DLPack provides."""
    dlpack_cuda, dlpack_default_stream = 2, 1
    if _is_torch(array) or not hasattr(array, "__dlpack_device__"):
        return array
    if array.__dlpack_device__()[0] != dlpack_cuda:
        return array
    return array.__dlpack__(stream=stream or dlpack_default_stream)
