"""The installed extension, C library and llama.cpp plugin, none of which needs gRPC or Protobuf."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kvtide
from kvtide import _core
from manual import ROOT, blocks

EXTENSION = Path(_core.__file__)
C_LIBRARY = EXTENSION.with_name("lib") / "libkvtide.so"
PLUGIN = C_LIBRARY.with_name("libkvtide-llama.so")


def test_a_cache_attends_keeps_its_budget_and_is_restored():
    cache = kvtide.Cache(1, query_heads=2, kv_heads=2, head_dim=32, budget="64KiB")
    q, k, v = np.random.default_rng(0).standard_normal((3, 600, 2, 32), np.float32)
    weights = np.exp(np.einsum("hd,thd->ht", q[7], k[:8]) / 32**0.5)
    dense = np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v[:8])
    np.testing.assert_allclose(cache.attend(0, q[:8], k[:8], v[:8])[7], dense, atol=5e-3)

    cache.attend(0, q[8:], k[8:], v[8:])
    assert cache.stats().demotions > 0
    assert cache.stats().used_bytes <= 64 << 10
    restored = kvtide.Cache.from_bytes(cache.to_bytes())
    step = (0, q[:1], k[:1], v[:1])
    np.testing.assert_array_equal(restored.attend(*step), cache.attend(*step))


def test_the_c_example_runs(tmp_path):
    (tmp_path / "main.c").write_text(blocks("c.md", "c")[0])
    link = [C_LIBRARY, f"-Wl,-rpath,{C_LIBRARY.parent}"]
    subprocess.run(["cc", "-I", ROOT / "c", "main.c", *link], cwd=tmp_path, check=True)
    first, *others = subprocess.check_output(["./a.out"], cwd=tmp_path, text=True).splitlines()
    assert first.startswith("1001 tokens")
    assert others == [first, first]


def test_the_plugin_lacks_only_what_llama_cpp_supplies():
    linked = subprocess.check_output(["ldd", "-r", PLUGIN], text=True, stderr=subprocess.STDOUT)
    assert f"{C_LIBRARY.name} => {C_LIBRARY.parent}" in linked
    lacking = re.findall(r"undefined symbol: (\S+)", linked)
    assert {name.split("_")[0] for name in lacking} == {"ggml"}


@pytest.mark.parametrize("library", [EXTENSION, C_LIBRARY, PLUGIN], ids=lambda path: path.name)
def test_it_links_neither_grpc_nor_protobuf(library):
    linked = subprocess.check_output(["ldd", library], text=True)
    assert "libc.so" in linked
    assert not re.search("libgrpc|libprotobuf|not found", linked)
