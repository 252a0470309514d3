"""The wheel, the source package and a git URL, each in a clean environment."""

import itertools
import json
import re
import shutil
import subprocess
import zipfile

import pytest

from manual import ROOT, blocks, commands
from sidecar import until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What the manylinux policy lets a wheel take from the system.
SYSTEM = re.compile(r"lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+|z|atomic)\.so")


@pytest.fixture(scope="module")
def dist(source, shell):
    # `make wheel` runs the same script, in a system that takes root to make.
    shell('scripts/wheel; "$PYTHON" -m build --sdist', source)
    return source / "dist"


@pytest.fixture(scope="module", params=["wheel", "sdist", "git"])
def home(request, dist, source, shell, tmp_path_factory):
    """A folder with kvtide in an environment, and no extra as yet."""
    folder = tmp_path_factory.mktemp(request.param)
    (package,) = {
        "wheel": dist.glob("*manylinux*.whl"),
        "sdist": dist.glob("*.tar.gz"),
        "git": [f"git+file://{source}"],
    }[request.param]
    shell(f'"$PYTHON" -m venv env; env/bin/pip install "{package}"', folder)
    yield folder
    shutil.rmtree(folder)  # torch is large.


@pytest.fixture
def run(home, shell):
    return lambda script, status=0: shell(f". env/bin/activate; {script}", home, status)


def test_a_missing_extra_says_what_to_install(run):
    assert "pip install 'kvtide[hf]'" in run(f"kvtide generate {MODEL} -p Hello", 2)
    assert "pip install 'kvtide[client]'" in run("kvtide status", 2)
    assert "pip install 'kvtide[vllm]'" in run("python -c 'from kvtide.vllm import Worker'", 1)


def test_the_extension_links_nothing_that_could_clash(home, run):
    (extension,) = home.glob("env/lib/*/site-packages/kvtide/_core*.so")
    linked = re.findall(r"(\S+) => (\S+)", run(f"ldd {extension}"))
    assert any("absl" in name for name, _ in linked)
    assert [name for name, _ in linked if not (SYSTEM.match(name) or "absl" in name)] == []
    if home.name.startswith("wheel"):
        everything = run(f"ldd {extension} {extension.parent}/{{bin,lib}}/*")
        outside = re.findall(rf"(\S+) => (?!{re.escape(str(home))})", everything)
        assert [name for name in outside if not SYSTEM.match(name)] == []


def test_the_wheel_has_the_notices_of_what_it_holds(dist):
    (path,) = dist.glob("*manylinux*.whl")
    with zipfile.ZipFile(path) as wheel:
        packages = re.findall(r"/licenses/third-party/(.+)/", "\n".join(wheel.namelist()))
    for part in ("absl", "cli11", "grpc", "hiredis", "nanobind", "nlohmann", "protobuf", "ssl"):
        assert any(part in package for package in packages), part


def test_replay_and_adjudicate_need_no_extra(home, run):
    shutil.copy(ROOT / "testdata" / "trace-v1.safetensors", home / "trace")
    assert "Verdict: " in run("kvtide replay trace --budget 20% --emit-contract request.json")
    assert json.loads(run("kvtide adjudicate request.json"))["outcome"] == "supported"


def test_generate_and_serve_work_with_the_extras(home, run):
    run("pip install 'kvtide[hf,client]'")  # kvtide itself is there already.
    ask = f"kvtide generate {MODEL} -p 'What is the capital of France?' --max-new-tokens 12"
    assert "Paris" in run(ask)
    line = [home / "env/bin/kvtide", "serve", "--listen", "unix:s"]
    with subprocess.Popen(line, cwd=home) as server:
        try:
            until((home / "s").exists)
            assert "Paris" in run(f"{ask} --server unix:s")
        finally:
            server.terminate()
    assert server.returncode == 0


def test_any_order_of_imports_works(home, run):
    use = (
        "cache = kvtide.Cache(1, query_heads=1, kv_heads=1, head_dim=8, budget=2**20); "
        "print(int(cache.attend(0, *torch.ones(3, 1, 1, 8)).sum()))"
    )
    modules = ["kvtide", "torch", "grpc, google.protobuf.descriptor_pool"]
    orders = list(itertools.permutations(modules))
    for order in orders if home.name.startswith("wheel") else orders[::5]:
        assert run(f"python -c 'import {', '.join(order)}; {use}'") == "8\n"


def test_a_checkout_installs_as_the_manual_says(source, shell, tmp_path):
    (install,) = commands(blocks("install.md", "sh")[0])
    shell('"$PYTHON" -m venv env', tmp_path)
    # The other tests install the extras' own packages.
    said = shell(f". {tmp_path}/env/bin/activate; {install} --no-deps", source)
    assert "Successfully installed kvtide" in said
    assert "does not provide the extra" not in said


def test_the_library_installs_with_no_protobuf(source, shell, tmp_path):
    (install,) = commands(blocks("install.md", "sh")[1])
    shell('"$PYTHON" -m venv env; env/bin/pip install pytest', tmp_path)
    hidden = "-Ccmake.define.CMAKE_DISABLE_FIND_PACKAGE_{Protobuf,gRPC,PkgConfig}=ON"
    script = (
        f". {tmp_path}/env/bin/activate; {install} {hidden}; pytest tests/smoke/test_library.py"
    )
    shell(script, source, SKBUILD_BUILD_DIR="build/library")
    assert not list(tmp_path.glob("env/lib/*/site-packages/kvtide/bin/*"))
