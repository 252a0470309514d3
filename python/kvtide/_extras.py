"""Optional dependencies."""

import importlib.util


def _found(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:  # Of the package that it would be in.
        return False


def require(extra: str, *modules: str) -> None:
    """Raises ImportError, saying what to install, unless all the modules can be found."""
    if missing := [name for name in modules if not _found(name)]:
        raise ImportError(f"this needs {' and '.join(missing)}: pip install 'kvtide[{extra}]'")
