import json

import pytest
import transformers

from helpers import FAMILIES, TRAINED_MODEL, forward, tiny_model, tokens
from kvtide.hf._runner import stock_bytes

HYBRID = {
    "model_type": "qwen3_5",
    "text_config": {
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "hidden_size": 1024,
        "head_dim": 256,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
    },
}
PLAIN = {"num_hidden_layers": 4, "num_attention_heads": 4, "hidden_size": 256}


@pytest.fixture
def plan(command, tmp_path):
    def run(config, *flags):
        path = tmp_path / "a cönfig.json"
        path.write_text(json.dumps(config), encoding="utf-16")
        status, output, errors = command("plan", path, "--tokens", 1000, "--json", *flags)
        return json.loads(output) if status == 0 else errors

    return run


def test_the_hybrid_saves_memory_but_no_time(plan):
    report = plan(HYBRID, "--weights", "1.6GB", "--memory", "2GB")
    assert report["kv_bytes_per_token"] == 12288
    assert report["kv_share"] == pytest.approx(12.288e6 / 1612.288e6)
    assert report["speedup_ceiling"] == pytest.approx(1 / (1 - report["kv_share"]))
    assert (report["sequences"], report["compressed_sequences"]) == (32, 325)
    assert "will save memory but no time" in report["recommendation"]
    assert "18 layers with no KV" in report["not_modeled"][0]
    assert "times as fast" in plan(HYBRID, "--weights", "1.6GB", "--batch", 64)["recommendation"]


def test_the_energy_ratios_are_the_published_ones(plan):
    rows = plan(PLAIN, "--weights", "1GB")["read_energy"]
    assert [round(row["ratio"], 1) for row in rows] == [1, 3.6, 3.1]
    assert [round(100 * row["metadata_share"], 1) for row in rows] == [3.1, 25, 7.1]


@pytest.mark.parametrize("family", FAMILIES)
def test_bytes_are_those_of_the_stock_caches_tensors(family, command, tmp_path):
    model = tiny_model(family)
    model.config.save_pretrained(tmp_path)
    for length in (20, 100):
        cache = transformers.DynamicCache(config=model.config)
        forward(model, cache, tokens(length))
        report = json.loads(command("plan", tmp_path, "--tokens", length, "--json")[1])
        # Between steps, a full sliding layer drops the token that the next will not see.
        dropped = report["sliding_layers"] * (length == 100)
        layer_bytes = report["kv_bytes_per_token"] // report["kv_layers"]
        assert report["kv_bytes"] == stock_bytes(cache) + dropped * layer_bytes


def test_a_hub_model_is_planned_from_its_config(command):
    report = json.loads(command("plan", TRAINED_MODEL, "--json")[1])
    assert report["weight_bytes"] == pytest.approx(2 * 134_515_008, rel=0.01)
    status, output, _ = command("plan", TRAINED_MODEL, "--kv-types", "q8_0/q5_1")
    assert (status, "modeled" in output, "23,040 B a token" in output) == (0, True, True)


@pytest.mark.parametrize(
    ("fields", "full", "sliding"),
    [
        ({"sliding_window": 8}, 0, 4),
        ({"sliding_window": 8, "use_sliding_window": False}, 4, 0),
        ({"sliding_window": 8, "model_type": "gemma2", "head_dim": 64}, 2, 2),
        ({"sliding_window": 8, "sliding_window_pattern": 4}, 1, 3),
        ({"full_attention_interval": 2}, 2, 0),
        ({"hybrid_override_pattern": "M*-M"}, 1, 0),
    ],
)
def test_older_configs_have_their_layers_found(plan, fields, full, sliding):
    report = plan(PLAIN | fields, "--weights", "1GB", "--kv-types", "q4_0")
    assert report["kv_bytes"] == (1000 * full + 8 * sliding) * 1024
    assert report["compressed_bytes"] == report["kv_bytes"] * 4.5 / 16


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        ({"hidden_size": 64}, [], "lacks num_hidden_layers"),
        (PLAIN, [], "lacks intermediate_size; give the weights' size with --weights"),
        (PLAIN | {"head_dim": "big"}, [], "head_dim is 'big'"),
        (PLAIN | {"kv_lora_rank": 512}, [], "latent attention"),
        (PLAIN | {"layer_types": ["odd"] * 4}, [], "a layer of type 'odd'"),
        (PLAIN, ["--weights", "heavy"], "--weights"),
        (PLAIN, ["--weights", "1GB", "--kv-types", "q3"], "use one of"),
        (PLAIN, ["--weights", "1GB", "--budget", "x%"], "budget"),
        ([], [], "a JSON object"),
    ],
)
def test_bad_input_is_named(plan, config, flags, cause):
    assert cause in plan(config, *flags)
