"""kvtide as a drop-in cache for transformers."""

from kvtide._extras import require as _require

_require("hf", "torch", "transformers")

from kvtide.hf._cache import TideCache  # noqa: E402
from kvtide.hf._conversation import Conversation  # noqa: E402

__all__ = ["Conversation", "TideCache"]
