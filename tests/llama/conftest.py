import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny_gguf

PEERS = Path(os.environ["KVTIDE_TEST_PEERS"])
# They have versions 2 and 3 of ggml's back-end API.
BUILDS = {"conda": PEERS / "conda-forge" / "bin", "source": PEERS / "llama.cpp" / "build" / "bin"}


@pytest.fixture(autouse=True)
def kvtide_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture(scope="session")
def flush_log(tmp_path_factory):
    library = tmp_path_factory.mktemp("preload") / "flush_log.so"
    source = Path(__file__).with_name("flush_log.cc")
    subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
    return library


@pytest.fixture(autouse=True)
def whole_output(monkeypatch, flush_log):
    monkeypatch.setenv("LD_PRELOAD", str(flush_log), prepend=os.pathsep)


def _folder(name):
    if name == "conda" and not BUILDS[name].exists():
        pytest.skip("conda-forge's llama.cpp is not installed")
    return BUILDS[name]


@pytest.fixture(params=["conda", pytest.param("source", marks=pytest.mark.long)])
def build(request):
    """A folder with all of llama.cpp's programs."""
    return _folder(request.param)


@pytest.fixture(params=BUILDS)
def completion(request):
    """llama-completion, the one program that is quick enough to build for every run."""
    return _folder(request.param) / "llama-completion"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda family="llama": tiny_gguf.write(folder / family, family))


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    import huggingface_hub

    source = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    path = tmp_path_factory.mktemp("trained") / "model.gguf"
    converter = PEERS / "llama.cpp" / "source" / "convert_hf_to_gguf.py"
    line = [sys.executable, converter, source, "--outtype", "f32", "--outfile", path]
    subprocess.run(line, check=True, capture_output=True)
    return path
