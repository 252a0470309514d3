"""The layering that docs/development.md describes."""

import ast
import graphlib
import importlib.util
import re

import pytest

from manual import ROOT

_LIBRARY = r"cachemgr/\w+\.h|kernels/tokens\.h"
# What each folder may include besides its own files.
MAY_INCLUDE = {
    "base/": "",
    "kernels/": "base/",
    "eviction/": "base/",
    "cachemgr/": "base/|kernels/|eviction/",
    "replay/": rf"base/|{_LIBRARY}|kvtide/v1/|kernels/half\.h|kernels/cpu/thread_pool\.h",
    "sidecar/": f"base/|{_LIBRARY}|kvtide/v1/|grpc/|replay/(io|contract)/",
    "c/": f"base/|{_LIBRARY}|replay/io/",
    "llama/": r"base/|c/kvtide\.h",
    "python/": f"base/|{_LIBRARY}",
}
# Only these parts of the package may import these when they load.
MAY_IMPORT = {
    "torch": {"hf", "vllm", "_eval", "_calibrate"},
    "transformers": {"hf", "_calibrate"},
    "kvtide.hf": {"hf", "_eval", "_calibrate"},
    "grpc": {"client"},
    "google": {"client"},
    "kvtide.client": {"client", "vllm"},
    "vllm": {"vllm"},
    "kvtide.vllm": {"vllm"},
    "kvtide._cli": {"_cli", "__main__.py"},
}


def folder_of(path):
    return next((folder for folder in MAY_INCLUDE if path.startswith(folder)), None)


def may_include(path, header):
    folder = folder_of(path)
    if header.startswith("absl/") or folder_of(header) == folder:
        return True
    return bool(MAY_INCLUDE[folder] and re.match(MAY_INCLUDE[folder], header))


@pytest.mark.parametrize(
    ("path", "header"),
    [
        ("kernels/isa.cc", "eviction/policy.h"),
        ("eviction/policy.h", "kernels/page.h"),
        ("cachemgr/cache.cc", "sidecar/store.h"),
        ("cachemgr/cache.cc", "kvtide/v1/verdict.pb.h"),
        ("sidecar/step.cc", "cachemgr/internal/sequence.h"),
        ("replay/cache_runner.cc", "cachemgr/internal/layout.h"),
        ("llama/slots.cc", "cachemgr/cache.h"),
        ("python/bindings/module.cc", "replay/trace.h"),
    ],
)
def test_a_crossing_is_noticed(path, header):
    assert not may_include(path, header)


@pytest.mark.parametrize("folder", MAY_INCLUDE)
def test_includes_keep_to_their_layers(folder):
    includes = [
        (str(path.relative_to(ROOT)), header)
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cc", ".cu", ".cuh")
        for header in re.findall(r'#include "(.*)"', path.read_text())
    ]
    assert includes
    assert [pair for pair in includes if not may_include(*pair)] == []


def test_what_is_linuxs_alone_is_in_one_file():
    linux = re.compile(
        r"<linux/|<sys/(auxv|vfs|inotify|epoll|eventfd|prctl)|O_TMPFILE|memfd_create\(|F_\w*SEAL\w*[,)]"
        r'|"/proc/|posix_fa\w+\(|MADV_|sigtimedwait|SO_DOMAIN|SOCK_(CLOEXEC|NONBLOCK)|MSG_CMSG'
    )
    sources = [path for folder in MAY_INCLUDE for path in (ROOT / folder).rglob("*")]
    found = [p for p in sources if p.suffix in (".h", ".cc", ".py") and linux.search(p.read_text())]
    assert found == [ROOT / "base" / "system.h"]


def imports(path):
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("module", MAY_IMPORT)
def test_imports_keep_to_their_layers(module):
    package = ROOT / "python" / "kvtide"
    importers = {
        path.relative_to(package).parts[0]
        for path in package.rglob("*.py")
        if any(f"{name}.".startswith(f"{module}.") for name in imports(path))
    }
    assert importers
    assert importers <= MAY_IMPORT[module]


def every_import(source, package=None):
    """Dotted names, from anywhere in the source: `from a import b` gives "a.b"."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


def import_cycle(root):
    """Some modules under `root` that import each other in a ring, or None."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in [*root.rglob("*.py"), *root.rglob("*.pyi")]
    }
    assert paths
    graph = {}
    for module, path in paths.items():
        names = every_import(path.read_text(), ".".join(path.parent.relative_to(root).parts))
        graph[module] = {name if name in paths else name.rpartition(".")[0] for name in names}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


@pytest.mark.parametrize(
    "source",
    [
        "import p.a",
        "from p import a",
        "from p import A",
        "from .a import A",
        "def f():\n    from p.a import A",
        "if TYPE_CHECKING:\n    from p.a import A",
    ],
)
def test_a_circular_import_is_noticed(source, tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "__init__.py").write_text("from p.a import A")
    (tmp_path / "p" / "a.py").write_text("from p import b")
    (tmp_path / "p" / "b.py").write_text("")
    assert import_cycle(tmp_path) is None
    (tmp_path / "p" / "b.py").write_text(source)
    assert import_cycle(tmp_path) >= {"p.a", "p.b"}


def test_no_import_is_circular():
    assert import_cycle(ROOT / "python") is None


def test_examples_import_only_the_public_api():
    listed = re.findall(r"^kvtide[\w.]+", (ROOT / "docs" / "surface.md").read_text(), re.MULTILINE)
    public = {*listed, *(name.rpartition(".")[0] for name in listed)}
    used = {
        name
        for path in (ROOT / "examples").rglob("*.py")
        for name in every_import(path.read_text())
        if name.partition(".")[0] == "kvtide"
    }
    assert used
    assert used <= public
