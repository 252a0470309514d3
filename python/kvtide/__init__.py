"""A KV cache that holds each sequence under a hard byte budget.

`kvtide.Cache` works with any engine, and imports no torch. `kvtide.hf.TideCache` is the drop-in
cache for transformers. Modules and names that begin with an underscore are internal.
"""

from importlib import import_module as _import_module
from importlib.metadata import version as _version
from typing import Any as _Any

from kvtide._cache import Cache
from kvtide._core import BudgetError, DeviceError, SnapshotError
from kvtide._options import Layer
from kvtide._pool import Pool
from kvtide._reports import KeptRows, Stats, TierSpan

__version__ = _version("kvtide")
__all__ = [
    "BudgetError",
    "Cache",
    "DeviceError",
    "KeptRows",
    "Layer",
    "Pool",
    "SnapshotError",
    "Stats",
    "TierSpan",
]


def __getattr__(name: str) -> _Any:
    """`kvtide.client` and `kvtide.hf` need extras, so they are imported only when they are used."""
    if name in ("client", "hf"):
        return _import_module(f"kvtide.{name}")
    raise AttributeError(f"module 'kvtide' has no attribute {name!r}")
