"""The backing store, as each way of using kvtide offers it."""

import json
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kvtide
from helpers import contents, generate, tiny_model, tokens
from kvtide.hf import TideCache
from sidecar import SHAPE, feed

LOAD = """
import json, resource, sys, numpy as np, kvtide
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
cache = kvtide.Cache(
    128, query_heads=2, kv_heads=2, head_dim=256, budget="128MiB", policy="fixed",
    kv_types="tide2", recent_tokens=0, backing=sys.argv[1],
)
rows = np.random.default_rng(0).standard_normal((512, 2, 256), np.float32)
before = resident()
for part in (rows, rows[100:101]):
    for layer in range(128):
        assert np.isfinite(cache.attend(layer, part, part, part)).all()
print(json.dumps(dict(cache.stats(), grown=resident() - before)))
"""


def load(folder, file_limit):
    line = [sys.executable, "-c", LOAD, folder, str(file_limit)]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    return json.loads(result.stdout), result.stderr


def test_a_directory_takes_no_resident_memory_and_keeps_no_file(tmp_path):
    stats, said = load(tmp_path, resource.RLIM_INFINITY)
    assert (said, stats["backing_faults"], stats["recalls"]) == ("", 0, 256)
    assert stats["grown"] < stats["used_bytes"] + stats["scratch_bytes"] + (4 << 20)
    assert stats["grown"] < stats["backing_bytes"] / 2
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_is_counted_and_told_once(tmp_path):
    stats, said = load(tmp_path, 1 << 20)
    assert stats["backing_faults"] > 3000
    assert len(said.splitlines()) == 1
    assert "warning: the backing store has failed (cannot write its file" in said


def test_places_are_checked_and_a_path_is_never_a_keyword(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for place in ("missing", Path("memory"), "a\0b"):
        with pytest.raises(ValueError, match="no file can be made"):
            kvtide.Cache(**SHAPE, backing=place)
    with pytest.raises(TypeError, match="backing is True"):
        kvtide.Cache(**SHAPE, backing=True)
    (tmp_path / "naïve dir").mkdir()
    cache = kvtide.Cache(**SHAPE, backing=tmp_path / "naïve dir", backing_limit=40960)
    feed(cache, 400)
    assert cache.stats().backing_bytes == cache.stats().backing_limit_bytes == 40960
    assert b"dir" not in cache.to_bytes()[:400]


def test_beams_and_a_saved_conversation_keep_their_exact_pages(tmp_path):
    model = tiny_model()
    caches = [TideCache(model, "48KiB", backing=place) for place in ("memory", tmp_path)]
    assert torch.equal(*(generate(model, cache, tokens(400), 12, num_beams=2) for cache in caches))
    assert caches[0].stats().recalls > 0
    caches[0].reset()
    first = generate(model, caches[0], tokens(400), 5)
    caches[0].save(tmp_path / "talk")
    caches[1].load(tmp_path / "talk")
    assert torch.equal(*(generate(model, cache, first, 40) for cache in caches))
    assert caches[0].stats().backing_bytes == caches[1].stats().backing_bytes > 0


def test_the_sidecar_chooses_the_directory_and_reserves_the_limit(serve, tmp_path):
    flags = ["--backing", tmp_path, "--backing-size", "3MiB", "--memory", "1MiB"]
    server = serve(*flags, "--store", tmp_path / "store", "--metrics", "127.0.0.1:0")
    client = server.connect()
    remote, local = client.create(**SHAPE, backing="disk"), kvtide.Cache(**SHAPE, backing="memory")
    np.testing.assert_array_equal(feed(remote, 400), feed(local, 400))
    with pytest.raises(kvtide.BudgetError, match="--backing-size"):
        remote.fork()
    with pytest.raises(kvtide.BudgetError, match="--memory"):
        client.create(**SHAPE, backing="memory")
    with pytest.raises(ValueError, match="the server chooses the directory"):
        client.create(**SHAPE, backing=tmp_path)
    remote.park("talk")
    remote = client.resume("talk")
    np.testing.assert_array_equal(feed(remote, 30), feed(local, 30))
    assert contents(remote) == contents(local)
    assert client._connection.call("GetSequence", remote._handle).options.backing == "disk"
    assert server.metrics()['kvtide_moves_total{kind="recall"}'] == local.stats().recalls > 0
    with pytest.raises(ValueError, match="start it with --backing"):
        serve().connect().create(**SHAPE, backing="disk")


def test_replay_counts_recalls_as_recoveries(replay, native, real_trace, tmp_path):
    (plain,), (backed,) = (
        replay(real_trace, "--budget", "20%", *flags) for flags in ([], ["--backing", tmp_path])
    )
    before, after = plain["policies"]["adaptive"], backed["policies"]["adaptive"]
    assert after["recalls"] > before["recalls"] == 0
    assert after["recovery_events"] == after["recalls"] + after["promotions"] + after["warm_hits"]
    assert after["output_error"] < before["output_error"]
    assert backed["policies"]["qevict"] == plain["policies"]["qevict"]
    assert backed["verdict"]["provenance"]["backing"]
    assert native(real_trace, "--backing", tmp_path / "missing").returncode == 2


def test_a_recall_ends_an_episode(replay, real_trace):
    before, after = (
        replay(real_trace, "--budget", "50%", *flags)[0]["policies"]["adaptive"]
        for flags in ([], ["--backing", "memory"])
    )
    assert after["global_lir"] > before["global_lir"] == 0


def test_the_commands_take_it(command, folder, handbook):
    flags = ["--backing", "memory", "--budget", "30%", "--json"]
    _, out, _ = command(
        "generate", folder, "-d", handbook, "-p", "?", "--max-new-tokens", 4, *flags
    )
    assert json.loads(out)["stats"]["backing_bytes"] > 0
    small = ["--tokens", 900, "--passages", 1, "--facts", 0, "--scored", 32, "--free-tokens", 0]
    results = json.loads(command("eval", folder, handbook, *small, *flags)[1])["results"]
    assert [(r["policy"], r["read_bytes_per_token"] > 0) for r in results[2:]] == [
        ("adaptive", False),
        ("adaptive+backing", True),
        ("qevict", False),
    ]
    status, _, err = command("eval", "no-such-model", handbook, "--backing", folder / "missing")
    assert (status, "no file can be made" in err) == (2, True)
