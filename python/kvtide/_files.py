"""Writes the files that users ask for."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path


def check_writable(path: Path) -> None:
    """Raises now what would otherwise come only after a long run."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder; give a file name")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is a pipe or a device; give a file name")
    folder = Path(os.path.realpath(path)).parent
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        raise ValueError(f"cannot write {path}: its folder is missing or read-only")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which becomes `path` only if the block succeeds. A link stays one."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".kvtide.{os.getpid()}{path.suffix}")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode  # Some writers make a file that only its owner reads.
        yield partial
        partial.chmod(usual_mode)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
