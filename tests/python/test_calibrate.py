"""Profiles: how they are measured, and where they are used."""

import json
import random

import numpy as np
import pytest
import torch

import kvtide
from helpers import TESTDATA, contents, tiny_model, tokens
from kvtide._calibrate import gradients
from kvtide._calibrate.measurements import choose_types, reversed_types
from kvtide._eval.passages import plant
from kvtide.hf import TideCache

FROZEN = TESTDATA / "profile-v1.json"
SMOL = {"layers": 30, "query_heads": 9, "kv_heads": 3, "head_dim": 64}


def write(path, **changes):
    heads = [{"keys": w, "values": w, "deletion": w} for w in (100, 0.01)]
    document = json.loads(FROZEN.read_text()) | {"kv_types": "nvm4", "model_id": "mine"}
    document["layers"] = [{"number": 0, "head_dim": 32, "heads": heads}]
    path.write_text(json.dumps(document | changes), encoding="utf-8-sig")
    return path


def filled(make=kvtide.Cache, budget="96KiB", **options):
    cache = make(1, query_heads=2, kv_heads=2, head_dim=32, budget=budget, **options)
    for rows in np.random.default_rng(0).standard_normal((16, 3, 100, 2, 32), np.float32):
        cache.attend(0, *rows)
    return cache


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "lfm2", "llama4_text"])
def test_the_gradient_through_attention_is_autograds(family, monkeypatch):
    model = tiny_model(family)
    passage = plant(tokens(300)[0].tolist(), 0, 1, list, random.Random(0))
    monkeypatch.setattr(gradients, "_loss", lambda logits, *_: logits.sin().sum())
    inputs = []
    model.get_input_embeddings().register_forward_hook(lambda *call: inputs.append(call[2]))
    found, _ = gradients.sensitivities(model, passage, torch.Generator())
    stock = inputs[-1].detach().clone().requires_grad_()
    model(inputs_embeds=stock, use_cache=False).logits[0, -150:].sin().sum().backward()
    assert (inputs[-1].grad - stock.grad).norm() < 1e-3 * stock.grad.norm()
    # The last two whole windows have too few far queries, or none.
    assert found[-1].key_cost[:-64].min() > 0 == found[-1].key_cost[-32:].max()


def test_bits_go_where_they_save_the_most():
    kl, sizes = np.array([[1, 0.1], [9, 0.9], [3, 0.3], [2, 0.2]]), np.array([[3, 4]] * 4)
    assert choose_types(kl, sizes, 14.5) == [0, 1, 1, 0]
    assert reversed_types(kl, sizes, [0, 1, 1, 0]) == [1, 0, 0, 1]


def test_a_profile_is_made_checked_and_used(command, folder, handbook, tmp_path, replay):
    path = tmp_path / "my prófile.json"
    line = ["calibrate", folder, handbook, "-o", path, "--tokens", 512, "--budget", "64KiB"]
    status, output, errors = command(*line, "--types", "turbo3, TURBO4", "--bits", 4.5, "--json")
    assert status == 0, errors
    report = json.loads(output)
    assert sorted(report["kv_types"].split(",")) == ["turbo3", "turbo4"]
    assert (report["bits"], report["passages"], report["held_out_passages"]) == (4.5, 3, 1)
    assert all(row["key_kl"] > 0 and row["noise_floor"] > 0 for row in report["layers"])
    assert report["results"][-1]["policy"] == "adaptive+profile"
    assert "noise floor" in command(*line)[1]

    assert command("generate", folder, "-p", "Hi", "--max-new-tokens", 2, "--profile", path)[0] == 0
    trace = tmp_path / "trace"
    command("record", folder, handbook, "--tokens", 600, "--layers", 1, "-o", trace)
    with_it, without = (
        replay(trace, "--budget", "50%", *flags)[0] for flags in (["--profile", path], [])
    )
    assert with_it["policies"]["adaptive"] != without["policies"]["adaptive"]
    with pytest.raises(ValueError, match="the profile is for another model"):
        TideCache(tiny_model(), "1MiB", profile=path)


def test_calibrate_refuses_what_it_cannot_do(command, folder, handbook, tmp_path):
    short = tmp_path / "short.txt"
    short.write_text("Too short.")
    for flags, cause in (
        ([short], "give a longer text"),
        ([handbook, "--bits", 1], "the narrowest of --types"),
        ([handbook, "--types", "q3"], "unknown KV type"),
    ):
        status, _, errors = command("calibrate", folder, *flags, "-o", tmp_path / "out")
        assert (status, cause in errors) == (2, True), errors
    assert not (tmp_path / "out").exists()


def test_weights_move_bytes_between_heads_everywhere(tmp_path, serve):
    path = write(tmp_path / "profile")
    cache = filled(profile=path)
    favoured, other = (sum(span.bytes for span in head) for head in cache.tiers(0))
    assert favoured > 3 * other
    with serve().connect() as client:
        assert contents(filled(client.create, profile=path), 1) == contents(cache, 1)
    loaded, rows = kvtide.Cache.from_bytes(cache.to_bytes()), np.ones((200, 2, 32), np.float32)
    for one in (cache, loaded):
        one.attend(0, rows, rows, rows)
    assert contents(loaded, 1) == contents(cache, 1)


def test_fixed_takes_its_types_and_value_levels(tmp_path):
    path = write(tmp_path / "profile", nvm4_levels=[0] * 16)
    (ours, _), (plain, _) = (
        filled(budget="1MiB", policy="fixed", **options).read(0)
        for options in ({"profile": path}, {"kv_types": "nvm4"})
    )
    np.testing.assert_array_equal(ours.keys, plain.keys)
    assert not ours.values[4:1000].any()


def test_the_frozen_profile_opens_whole(real_trace, replay, native, tmp_path):
    cache = kvtide.Cache(**SMOL, budget="4MiB", policy="fixed", profile=FROZEN)
    rows = np.ones((100, 9, 64), np.float32)
    for layer, entry in enumerate(json.loads(FROZEN.read_text())["kv_types"].split(",")):
        cache.attend(layer, rows, rows[:, :3], rows[:, :3])
        span = cache.tiers(layer)[0][1]
        assert (span.key_type, span.value_type) == (entry.split("/")[0], entry.split("/")[-1])
    (report,) = replay(real_trace, "--budget", "20%", "--profile", FROZEN)
    assert len(report["verdict"]["provenance"]["profile_sha256"]) == 64
    for changes, cause in (
        ({}, "another model"),
        ({"layers": [{}]}, "damaged"),
        ({"version": 3}, "newer"),
    ):
        result = native(real_trace, "--profile", write(tmp_path / "profile", **changes))
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"format": "other"}, {}, "not a profile"),
        ({"version": 3}, {}, "use a newer kvtide"),
        ({"layers": [{}]}, {}, "lacks 'number'"),
        ({"kv_types": 4}, {}, "wrong type"),
        ({"layers": []}, {}, "another model: it has 0 layers, not 1"),
        ({"nvm4_levels": [1]}, {}, "16 ascending"),
        ({}, {"model_id": "yours"}, 'it is of "mine", not "yours"'),
        ({}, {"policy": "recent"}, "takes none"),
    ],
)
def test_a_bad_profile_is_named(tmp_path, changes, options, cause):
    with pytest.raises(ValueError, match=cause):
        filled(profile=write(tmp_path / "profile", **changes), **options)
