"""The caller's arrays, as the library takes them."""

from typing import Any

import numpy as np


def is_torch(array: Any) -> bool:
    return hasattr(array, "requires_grad")


def readable(array: Any) -> Any:
    """The array with a contiguous last axis, and no gradient."""
    if isinstance(array, np.ndarray):
        return array.copy() if array.ndim and array.strides[-1] != array.itemsize else array
    if is_torch(array):
        array = array.detach() if array.requires_grad else array
        return array.contiguous() if array.ndim and array.stride(-1) != 1 else array
    return array


def output_for(queries: Any, value_dim: int, device: str) -> Any:
    shape = (*getattr(queries, "shape", ())[:2], value_dim)
    if is_torch(queries):
        return queries.new_empty(shape)
    if device != "cpu" and not isinstance(queries, np.ndarray):
        raise TypeError(f"kvtide can make an array on {device} only for torch; pass out=")
    is_half = isinstance(queries, np.ndarray) and queries.dtype == np.float16
    return np.empty(shape, np.float16 if is_half else np.float32)
