"""The vLLM plugin; see docs/vllm.md. It does nothing unless KVTIDE_BUDGET is set."""

import os as _os
from typing import Any as _Any

_TESTED_VERSION = "0.35.0"


def _check_version() -> None:
    from kvtide._extras import require

    require("vllm", "vllm")
    import vllm

    if vllm.__version__.partition("+")[0] != _TESTED_VERSION:
        raise RuntimeError(
            f"kvtide works with vLLM {_TESTED_VERSION}, but this is {vllm.__version__}; "
            "pip install 'kvtide[vllm]', or unset KVTIDE_BUDGET"
        )


def _register() -> None:
    """vLLM calls this in each of its processes."""
    if not _os.environ.get("KVTIDE_BUDGET"):
        return
    _check_version()
    from kvtide.vllm._install import install

    install()


def __getattr__(name: str) -> _Any:
    """`Worker` is for --worker-cls. Its base depends on the platform, so it is made late."""
    if name != "Worker":
        raise AttributeError(f"module 'kvtide.vllm' has no attribute {name!r}")
    _check_version()
    from kvtide.vllm._worker import Worker

    return Worker
