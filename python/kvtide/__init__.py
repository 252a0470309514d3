"""A KV cache that holds each sequence under a hard byte budget.

`kvtide.Cache` works with any engine, and imports no torch. `kvtide.hf.TideCache` is the drop-in
cache for transformers. Modules and names that begin with an underscore are internal.
"""

from importlib.metadata import version as _version

from kvtide._cache import Cache
from kvtide._core import BudgetError, DeviceError
from kvtide._options import Layer
from kvtide._reports import KeptRows, Stats, TierSpan

__version__ = _version("kvtide")
__all__ = ["BudgetError", "Cache", "DeviceError", "KeptRows", "Layer", "Stats", "TierSpan"]
