"""A cache that a child process inherits through os.fork."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, sys, threading, time, numpy as np, kvtide
backing, busy = sys.argv[1] or None, sys.argv[2] == "busy"
cache = kvtide.Cache(
    1, query_heads=8, kv_heads=8, head_dim=64, budget="64MiB", policy="fixed", kv_types="tide2",
    threads=2, backing=backing,
)
rows = np.random.default_rng(0).standard_normal((1000, 8, 64), np.float32)
cache.attend(0, rows, rows, rows)
step = [rows[100:101] * 3, rows[:1], rows[:1]]
expected = cache.fork().attend(0, *step)
if busy:
    long = np.tile(rows, (6, 1, 1))
    out = np.zeros_like(long)
    prompt = threading.Thread(target=lambda: cache.fork().attend(0, long, long, long, out=out))
    prompt.start()
    while not out[0].any():
        time.sleep(0.001)
if (child := os.fork()) == 0:
    try:
        cache.stats()
        same = np.array_equal(cache.attend(0, *step), expected)
        cache.attend(0, rows, rows, rows)
        print("works" if same else "differs")
    except ValueError as error:
        print(error)
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
assert np.array_equal(cache.attend(0, *step), expected)
cache.to_bytes()
assert cache.stats().backing_faults == 0
assert backing is None or cache.stats().recalls > 0
"""


@pytest.mark.parametrize(
    ("backing", "state", "said"),
    [
        ("", "idle", "works"),
        ("memory", "idle", "works"),
        (".", "idle", "its backing file is the parent's"),
        ("", "busy", "while it was in use"),
    ],
)
def test_the_child_works_or_refuses_exits_and_harms_nothing(tmp_path, backing, state, said):
    line = [sys.executable, "-c", SCRIPT, backing, state]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    assert said in result.stdout
