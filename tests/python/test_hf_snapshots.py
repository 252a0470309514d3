"""A snapshot holds a whole conversation, and opens only where its keys mean the same."""

import pytest
import torch

import kvtide
from helpers import (
    TESTDATA,
    LowRank,
    ample,
    assert_near,
    forward,
    generate,
    tiny_model,
    tiny_qwen_vl,
    tokens,
)
from kvtide.hf._note import Note


@pytest.fixture
def path(tmp_path):
    return tmp_path / "talk"


def saved(model, path, **options):
    cache = ample(model, **options)
    forward(model, cache, tokens(40))
    cache.save(path, note=b"mine")
    return cache


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text", "falcon_h1"])
def test_a_hybrid_goes_on_from_a_file(family, path):
    model = tiny_model(family)
    cache, loaded = saved(model, path), ample(model)
    forward(model, loaded, tokens(5, rows=2))
    assert loaded.load(path) == b"mine"
    assert forward(model, loaded, tokens(3), 1).equal(forward(model, cache, tokens(3), 1))
    cache.sequences[0].save(path)
    with pytest.raises(ValueError, match="lacks the state of this model's recurrent layers"):
        loaded.load(path)
    assert forward(model, loaded, tokens(1)).equal(forward(model, cache, tokens(1)))


def test_a_hybrid_goes_on_through_the_sidecar(serve, tmp_path):
    model, client = tiny_model("falcon_h1"), serve("--store", tmp_path).connect()
    local, parked, resumed = (ample(model, server=server) for server in (None, client, client))
    for cache in (local, parked):
        forward(model, cache, tokens(40))
    parked.park("talk", note=b"mine")
    assert resumed.resume("talk") == b"mine"
    assert_near(forward(model, resumed, tokens(3), 1), forward(model, local, tokens(3), 1))


def test_positions_after_an_image_belong_to_the_conversation(path):
    model, image = tiny_qwen_vl()
    ids = image.pop("input_ids")
    first = generate(model, None, ids, 8, **image)
    expected = forward(model, None, first, **image | {"mm_token_type_ids": (first == 1).int()})
    cache = ample(model)
    generate(model, cache, ids, 1, **image)
    cache.save(path)
    generate(model, ample(model), tokens(9) + 4 & 127, 1)  # Another conversation, with no image.
    assert_near(forward(model, cache, first[:, -8:]), expected[:, -8:])

    model, _ = tiny_qwen_vl()  # As in a new process.
    loaded = ample(model)
    loaded.load(path)
    assert_near(forward(model, loaded.fork(), first[:, -8:]), expected[:, -8:])
    options = {"output_logits": True, "return_dict_in_generate": True}
    assert_near(generate(model, loaded, first, 1, **options).logits[0], expected[:, -1])


@pytest.mark.parametrize(
    ("name", "value"), [("active_adapter", "b"), ("disable_adapters", True), ("scaling", 2.0)]
)
def test_another_adapter_is_refused(name, value, path):
    model = tiny_model()
    attention = model.model.layers[0].self_attn
    attention.k_proj = LowRank(attention.k_proj)
    cache, before = saved(model, path), getattr(attention.k_proj, name)
    setattr(attention.k_proj, name, value)
    for _ in range(2):
        for loader in (cache, ample(model)):
            with pytest.raises(ValueError, match=f"adapters, but this one has .*{name}={value!r}"):
                loader.load(path)
        cache.save(path)  # Its keys are still those of the first adapter.
    setattr(attention.k_proj, name, before)
    assert ample(model).load(path) == b""


@pytest.mark.parametrize(
    "change",
    [{"layer_norm_eps": 0.1}, {"rope_parameters": {"rope_type": "default", "rope_theta": 9.0}}],
    ids=str,
)
def test_another_setting_is_refused(change, path):
    saved(tiny_model("cohere"), path)
    with pytest.raises(ValueError, match=f"for {next(iter(change))}"):
        ample(tiny_model("cohere", **change)).load(path)
    harmless = {"use_cache": False, "eos_token_id": 3, "attention_dropout": 0.1}
    assert ample(tiny_model("cohere", **harmless)).load(path) == b"mine"


def test_a_single_changed_weight_is_refused_unless_the_caller_names_the_model(path, tmp_path):
    model = tiny_model()
    cache, named = saved(model, path), saved(model, tmp_path / "named", model_id="mine")
    model.model.layers[0].self_attn.k_proj.weight.data[0, 1] += 1
    with pytest.raises(ValueError, match="checksum of its weights"):
        cache.load(path)
    assert named.load(tmp_path / "named") == b"mine"


@pytest.mark.parametrize("note", [b"", b"token ids", Note(b"inner").to_bytes()[:9]])
def test_a_snapshot_with_no_state_of_a_tidecache_keeps_its_note(note, path):
    model = tiny_model()
    cache, loaded = saved(model, path), ample(model)
    cache.sequences[0].save(path, note=note)  # As earlier releases wrote it.
    assert loaded.load(path) == note
    assert forward(model, loaded, tokens(3)).equal(forward(model, cache, tokens(3)))


def test_damaged_or_newer_state_is_refused(path):
    cache, good = ample(tiny_model()), Note(b"").to_bytes()
    for note, cause in ((good[:-3], "damaged"), (good[:12] + b"\2" + good[13:], "of version 2")):
        cache.sequences[0].save(path, note=note)
        with pytest.raises(kvtide.SnapshotError, match=cause):
            cache.load(path)
    with pytest.raises(TypeError, match="must be bytes"):
        cache.save(path, note="text")


def frozen_model():
    """Its weights do not depend on how a release of transformers or torch draws them."""
    model = tiny_model("falcon_h1", num_hidden_layers=1)
    for name, weights in model.named_parameters():
        steps = torch.arange(weights.numel()).square() * 31 + len(name)
        weights.data = ((steps % 257 - 128) / 512).view_as(weights) + ("norm" in name)
    return model


def test_the_frozen_sample_of_version_1_goes_on():
    model, ids = frozen_model(), torch.arange(1, 16)[None]
    cache = ample(model)
    assert cache.load(TESTDATA / "tidecache-v1.kvtide") == b"tokens 1 to 12"
    assert_near(forward(model, cache, ids[:, 12:], 1), forward(model, None, ids)[:, 12:])
