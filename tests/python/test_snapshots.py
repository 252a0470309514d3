"""Snapshot files: the frozen samples, links and pipes, and their memory."""

import json
import os
import stat
import subprocess
import sys

import numpy as np
import pytest

import kvtide
from frozen import observe
from helpers import TESTDATA

EXPECTED = json.loads((TESTDATA / "snapshots.json").read_text())

# Prints what saving, or loading, adds to the peak of resident memory beyond the cache itself.
STREAM = """
import re, sys, numpy as np, kvtide
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
path, backing = sys.argv[2], sys.argv[3] or None
if sys.argv[1] == "save":
    cache = kvtide.Cache(
        256, query_heads=2, kv_heads=2, head_dim=256, budget="1GiB", policy="fixed",
        kv_types="tide2" if backing else "f16", recent_tokens=0, backing=backing,
    )
    rows = np.random.default_rng(0).standard_normal((132, 2, 256), np.float32)
    for layer in range(256):
        cache.attend(layer, rows, rows, rows)
    before = peak()
    cache.save(path)
    print(peak() - before)
else:
    before = peak()
    cache = kvtide.Cache.load(path, backing=backing)
    print(peak() - before - cache.stats().used_bytes)
"""


def small(tokens):
    cache = kvtide.Cache(1, query_heads=1, kv_heads=1, head_dim=8, budget="1MiB")
    cache.attend(0, *[np.ones((tokens, 1, 8), np.float32)] * 3)
    return cache


@pytest.mark.parametrize("name", EXPECTED)
def test_a_frozen_snapshot_holds_and_gives_exactly_what_it_did(name):
    assert observe(TESTDATA / name) == EXPECTED[name]


def test_every_policy_has_frozen_samples_and_every_sample_is_compared():
    names = {path.name for path in TESTDATA.glob("snapshot-*.kvtide")}
    assert names == set(EXPECTED)
    policies = kvtide._core.policy_names()
    assert {f"snapshot-v{v}-{policy}.kvtide" for v in (2, 3) for policy in policies} <= names


@pytest.mark.parametrize("sample", ["v1-adaptive", "v1-qevict", "v2-backed"])
def test_a_frozen_snapshot_keeps_its_note(sample):
    cache = kvtide.Cache.load(TESTDATA / f"snapshot-{sample}.kvtide", model_id="sample")
    noted = json.loads(cache.note)
    assert {name: cache.stats()[name] for name in noted["stats"]} == noted["stats"]


@pytest.mark.parametrize("target_exists", [True, False])
def test_saving_to_a_link_writes_its_target(tmp_path, target_exists):
    link, target = tmp_path / "link", tmp_path / "folder" / "target"
    target.parent.mkdir()
    link.symlink_to("folder/target")
    if target_exists:
        small(1).save(target)
    small(2).save(link)
    assert link.is_symlink()
    assert kvtide.Cache.load(target).stats().tokens_seen == 2
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_what_is_no_file_is_refused_and_left(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    causes = {"pipe": "a pipe", "/dev/null": "a device", "": "a folder", "loop": "symbolic links"}
    for name, cause in (causes | {"a\0b": "Invalid argument"}).items():
        with pytest.raises(OSError, match=cause):
            small(1).save(tmp_path / name)
    assert (tmp_path / "pipe").is_fifo()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["loop", "pipe"]


@pytest.mark.parametrize("backed", [False, True])
def test_saving_and_loading_take_little_memory(tmp_path, backed):
    path = tmp_path / "large"
    for verb in ("save", "load"):
        line = [sys.executable, "-c", STREAM, verb, path, tmp_path if backed else ""]
        # The file's writer may have 8 MiB queued.
        assert int(subprocess.check_output(line)) < (12 if backed else 4) << 20
    assert path.stat().st_size > 64 << 20
