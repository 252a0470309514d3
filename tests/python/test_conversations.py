"""A model's conversation outlives its process: in a file, and through the sidecar."""

import json

import pytest
import torch

import kvtide
from helpers import TRAINED_MODEL, generate, left_pad, tiny_model, tokens
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner
from valkey import Valkey


def test_a_file_resumes_only_for_its_own_model(tmp_path):
    model, path = tiny_model(), tmp_path / "naïve talk"
    cache, loaded = TideCache(model, "48KiB"), TideCache(model, "1GiB")
    first = generate(model, cache, tokens(400), 5)
    cache.save(path, note=b"ids")
    assert loaded.load(path) == b"ids"
    assert torch.equal(generate(model, loaded, first, 40), generate(model, cache, first, 40))
    with pytest.raises(ValueError, match="the snapshot is of the model"):
        TideCache(tiny_model(seed=1), "48KiB").load(path)
    with pytest.raises(FileNotFoundError):
        loaded.load(tmp_path / "missing")
    with pytest.raises(kvtide.SnapshotError, match="not a kvtide snapshot"):
        loaded.load(__file__)
    with pytest.raises(ValueError, match="with server= use park"):
        loaded.park("name")


def test_padded_beams_go_through_the_sidecar(serve):
    model, ids = tiny_model(), left_pad([tokens(5), tokens(300)])
    caches = [TideCache(model, "48KiB", server=server) for server in (serve().address, None)]
    assert torch.equal(*(generate(model, cache, ids, 20, num_beams=2) for cache in caches))
    with pytest.raises(ValueError, match="single row"):
        caches[0].park("name")
    caches[0].sequences[0]._session.close()


@pytest.mark.long
def test_a_trained_model_goes_on_alike_after_a_kill_and_on_a_replica(serve, handbook, tmp_path):
    runner = Runner.load(TRAINED_MODEL)
    prompt = runner.encode(handbook.read_text())[:500]
    local = TideCache(runner.model, "3MiB")
    first = prompt + runner.answer(local, prompt, 12)
    assert local.stats().warm_windows > 0
    second = runner.answer(local, first, 12)

    with Valkey(tmp_path) as valkey:
        url = valkey.url
        alone, *replicas = (serve("--store", store) for store in (tmp_path / "store", url, url))
        for parks, resumes in ((alone, alone), replicas):
            cache = TideCache(runner.model, "3MiB", server=parks.connect())
            assert prompt + runner.answer(cache, prompt, 12) == first
            cache.park("talk")
            parks.kill()
            parks.start()
            cache = TideCache(runner.model, "3MiB", server=resumes.connect())
            cache.resume("talk")
            assert runner.answer(cache, first, 12) == second


def test_generate_parks_and_resumes_by_name(command, serve, folder, tmp_path):
    line = ["generate", folder, "--server", serve("--store", tmp_path).address, "--json"]
    line += ["--max-new-tokens", 4, "-p", "Hello"]
    first = json.loads(command(*line, "--park", "talk")[1])
    second = json.loads(command(*line, "--resume", "talk", "--park", "talk")[1])
    assert first["stats"]["tokens_seen"] < second["stats"]["tokens_seen"]
    larger = command(*line, "--resume", "talk", "--budget", "8MiB", "--policy", "adaptive")
    assert json.loads(larger[1])["stats"]["budget_bytes"] == 8 << 20
    double = json.loads(command(*line, "--resume", "talk", "--budget", "20%")[1])
    assert double["stats"]["budget_bytes"] == pytest.approx(
        2 * first["stats"]["budget_bytes"], 1e-3
    )
    command(*line, "--budget", "100%", "--hot-dtype", "f32", "--park", "short")
    longer = [*line, "--resume", "short", "-p", "Why? " * 200]
    stats = json.loads(command(*longer, "--budget", "lossless")[1])["stats"]
    assert stats["lossless_tokens"] >= stats["tokens_seen"] > 400
    assert command(*line, "--resume", "short", "--budget", "10%")[0] == 0
    status, _, errors = command(*line, "--resume", "other")
    assert (status, "no snapshot named 'other'" in errors) == (2, True)
    assert "need --server" in command("generate", folder, "-p", "Hello", "--park", "x")[2]


def test_a_flag_that_would_change_a_parked_conversation_is_refused_before_the_model_loads(
    command, serve, folder, tmp_path
):
    line = ["--server", serve("--store", tmp_path).address, "--max-new-tokens", 1, "-p", "Hello"]
    same = ["--hot-dtype", "f32", "--sink-tokens", 2, "--backing", "memory"]
    assert command("generate", folder, *line, *same, "--park", "talk")[0] == 0
    line += ["--resume", "talk"]
    assert command("generate", folder, *line, *same, "--recent-tokens", 32)[0] == 0
    for flags in (
        ["--policy", "recent"],
        ["--recent-tokens", 8],
        ["--hot-dtype", "f16"],
        ["--backing-limit", "1MiB", "--backing", "memory"],
        ["--no-probe"],
    ):
        status, _, errors = command("generate", tmp_path / "no model", *line, *flags)
        assert (status, f"{flags[0]} is not as it was" in errors) == (2, True), errors
