"""The probe: what it measures, when it runs, and where its result is kept."""

import json
import struct
import warnings

import pytest
import torch
import transformers

import kvtide
from helpers import TESTDATA, contents, forward, tiny_model, tokens
from kvtide._profile import read_profile
from kvtide.hf import TideCache, _probed
from kvtide.hf._probe import watch
from kvtide.hf._runner import Runner


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """A cache folder of its own."""
    monkeypatch.setenv("KVTIDE_CACHE_DIR", str(tmp_path / "kept"))
    return tmp_path / "kept"


def held(model, **options):
    cache = TideCache(model, "48KiB", **options)
    forward(model, cache, tokens(700), 100)
    return contents(cache.sequences[0])


def said(make):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make()
    return [str(warning.message) for warning in caught if "probe" in str(warning.message)]


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "gpt_oss", "lfm2", "deepseek_v3", "llama4_text"]
)
def test_it_sees_the_look_ups_that_the_kernels_report(family):
    model, ids = tiny_model(family), tokens(400)
    found = watch(Runner(model, None), ids[0].tolist(), 128)
    cache = TideCache(model, "1GiB", hot_dtype="f32")
    forward(model, cache, ids, 90)
    expected = torch.cat([lookups.double().pow(4).sum(1) for lookups in found.values()])
    saved = cache.sequences[0].to_bytes().partition(b"lookup_fourth")[2]
    learnt = torch.tensor(struct.unpack_from(f"<{len(expected)}d", saved, 4)).double()
    assert expected.max() > 0
    torch.testing.assert_close(learnt**0.25, expected**0.25, rtol=1e-3, atol=1e-9)


def test_a_heads_look_up_sums_over_the_layers_that_share_it():
    model, ids = tiny_model("gemma4_text"), tokens(400)
    found = watch(Runner(model, None), ids[0].tolist(), 128)
    model.set_attn_implementation("eager")
    weights = model(ids, output_attentions=True).attentions
    pages = (torch.arange(400) - 4) // 32
    distant = (pages > 0) & (pages[:, None] - pages >= 8)
    expected = sum((weights[layer][0].square() * distant).sum(2) for layer in (1, 3))
    assert found.keys() == {0, 1}
    torch.testing.assert_close(found[1], expected.view(2, 2, -1).sum(1), atol=1e-3, rtol=0)


def test_it_runs_once_and_is_the_profile_that_the_command_writes(
    model, folder, kept, command, tmp_path, monkeypatch
):
    probed = held(model)
    (file,) = kept.iterdir()
    status, table, _ = command("probe", folder, "-o", tmp_path / "profile.json")
    assert (status, "sharpest of 4 KV heads" in table) == (0, True)
    assert file.read_text() == (tmp_path / "profile.json").read_text()

    monkeypatch.setattr(_probed, "_found", {})  # As in a new process.
    monkeypatch.setattr(_probed, "probe", pytest.fail)
    assert held(model) == held(model, model_id="mine") == probed
    assert held(model, probe=False, profile=file) == probed


@pytest.mark.parametrize(
    "options",
    [
        {"probe": False},
        {"budget": "2MiB"},
        {"budget": "lossless"},
        {"policy": "recent"},
        {"policy": "fixed"},
    ],
)
def test_it_does_not_run_when_told_not_to_or_when_it_cannot_matter(model, kept, options):
    TideCache(model, **{"budget": "64KiB"} | options)
    assert not kept.exists()


def test_it_takes_nothing_from_the_budget(model):
    probed, plain = (TideCache(model, "48KiB", probe=probe).stats() for probe in (True, False))
    assert probed.used_bytes == plain.used_bytes


def test_bad_options_are_refused_before_it_runs(model, kept):
    with pytest.raises(ValueError, match="raise budget"):
        TideCache(model, "1KiB")
    with pytest.raises(TypeError, match="probe is 'no'"):
        TideCache(model, "64KiB", probe="no")
    assert not kept.exists()


@pytest.mark.parametrize("damage", ["{", '{"lookup": NaN', "another model", "no folder"])
def test_a_damaged_folder_falls_back_to_learning_and_says_so_once(model, kept, damage, monkeypatch):
    TideCache(model, "48KiB")
    (file,) = kept.iterdir()
    monkeypatch.setattr(_probed, "_found", {})
    if damage == "no folder":
        file.unlink()
        kept.rmdir()
        kept.touch()
    elif damage == "another model":
        file.write_text((TESTDATA / "profile-v2.json").read_text())
    else:
        file.write_text(damage)
    (message,) = said(lambda: [TideCache(model, "48KiB") for _ in range(2)])
    assert "it will learn" in message
    assert str(kept) in message
    assert held(model) == held(model, probe=False)


def test_a_model_that_cannot_be_probed_says_why_once(model, kept):
    (message,) = said(lambda: [TideCache(tiny_model(), "48KiB") for _ in range(2)])
    assert "no name or folder" in message
    model.config.max_position_embeddings = 600
    (message,) = said(lambda: TideCache(model, "48KiB"))
    assert "needs 512 tokens" in message


def test_an_older_profile_keeps_its_weights_and_gains_the_look_ups(model, kept, tmp_path):
    TideCache(model, "48KiB")
    document = json.loads(next(kept.iterdir()).read_text())
    heads = [head for layer in document["layers"] for head in layer["heads"]]
    heads[0]["deletion"] = 1000
    (tmp_path / "new.json").write_text(json.dumps(document))
    for head in heads:
        del head["lookup"]
    (tmp_path / "old.json").write_text(json.dumps(document | {"version": 1}))
    assert held(model, profile=tmp_path / "old.json") == held(model, profile=tmp_path / "new.json")
    assert held(model, profile=tmp_path / "old.json") != held(model)


def test_the_frozen_profile_of_version_2_steers_a_cache_a_snapshot_and_the_sidecar(serve):
    path = TESTDATA / "profile-v2.json"
    lookups = [[head.lookup for head in layer.heads] for layer in read_profile(path).layers]
    sharpest = max((x, layer, h) for layer, row in enumerate(lookups) for h, x in enumerate(row))
    shape = {"layers": 30, "query_heads": 3, "kv_heads": 3, "head_dim": 64, "budget": "2MiB"}
    local = kvtide.Cache.from_bytes(kvtide.Cache(**shape, profile=path).to_bytes())
    remote = serve().connect().create(**shape, profile=path)
    rows = torch.randn(3, 600, 3, 64, generator=torch.Generator().manual_seed(0))
    for layer in range(30):
        for cache in (local, remote):
            cache.attend(layer, rows[0] / 8, rows[1], rows[2])
    _, layer, head = sharpest
    assert local.stats().cold_windows > 500
    assert all(span.tier != "cold" for span in local.tiers(layer)[head])
    assert contents(local, 30) == contents(remote, 30)
