"""Builds and installs kvtide as a user would, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from manual import ROOT


@pytest.fixture(scope="session")
def shell(tmp_path_factory):
    """Runs a script in a folder, and gives what it printed."""
    # Every build is of the same sources, so all but the first come from the cache.
    environment = os.environ | {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
        "CCACHE_DIR": str(tmp_path_factory.mktemp("ccache")),
        "CCACHE_BASEDIR": "/",
        "SKBUILD_BUILD_DIR": "build",
        "CMAKE_BUILD_PARALLEL_LEVEL": str(os.cpu_count()),
        "PYTHON": sys.executable,
    }
    environment.pop("PYTHONPATH", None)

    def run(script, folder, status=0, **variables):
        result = subprocess.run(
            ["bash", "-ec", script],
            cwd=folder,
            env=environment | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    return run


@pytest.fixture(scope="session")
def source(tmp_path_factory, shell):
    """A repository of its own, with the working tree's files."""
    folder = tmp_path_factory.mktemp("source") / "kvtide"
    listed = shell("git ls-files -z --cached --others --exclude-standard", ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    shell("git init; git add .; git -c user.name=test -c user.email= commit -m test", folder)
    return folder
