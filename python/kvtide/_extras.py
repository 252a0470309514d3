"""Optional dependencies."""

import importlib.util


def require(extra: str, *modules: str) -> None:
    """Raises ImportError, saying what to install, unless all the modules can be found."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise ImportError(f"this needs {' and '.join(missing)}: pip install 'kvtide[{extra}]'")
