"""tests/families holds a plan's bytes to the stock cache's, for every architecture."""

import json
import subprocess
import sys

import pytest
import transformers

import kvtide
import released_configs as released
from helpers import TRAINED_MODEL, forward, tiny_model, tokens

MIB = 1 << 20
HYBRID = {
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
SMALL = PLAIN | {"num_key_value_heads": 2, "intermediate_size": 64, "vocab_size": 1000}


@pytest.fixture
def without_transformers(monkeypatch):
    """It then cannot be found, as in an install with no extra."""
    return lambda: monkeypatch.setitem(sys.modules, "transformers", None)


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
    assert "the constant state of recurrent layers" in report["not_modeled"]
    assert "times as fast" in plan(HYBRID, "--weights", "1.6GB", "--batch", 64)["recommendation"]


def test_the_energy_ratios_are_the_published_ones(plan):
    rows = plan(PLAIN, "--weights", "1GB")["read_energy"]
    assert [round(row["ratio"], 1) for row in rows] == [1, 3.6, 3.1]
    assert [round(100 * row["metadata_share"], 1) for row in rows] == [3.1, 25, 7.1]


@pytest.mark.parametrize(
    ("name", "rows_by_bytes"),
    [
        ("GEMMA_3_4B", {4096: 5 * 32768 + 29 * 1024}),
        ("MIMO_V2_FLASH", {2560: 9 * 32768, 5120: 39 * 128}),
        # Windows, which the stock cache holds twice; compressed rows; and the indexer's keys.
        ("DEEPSEEK_V4_FLASH", {2048: 43 * 128, 1024: 21 * 8192 + 20 * 256, 256: 21 * 8192}),
        ("NEMOTRON_SUPER_49B", {4096: 49 * 32768}),
        ("LLAMA_4_SCOUT", {4096: 12 * 32768 + 36 * 8192}),
        ("DEEPSEEK_V3", {1152: 61 * 32768}),
    ],
)
def test_a_released_model_has_the_kv_of_its_layers(plan, name, rows_by_bytes):
    report = plan(getattr(released, name), "--tokens", 32768, "--weights", "100GB")
    assert report["kv_bytes"] == sum(size * rows for size, rows in rows_by_bytes.items())


@pytest.mark.parametrize(
    ("name", "billions"),
    [("NEMOTRON_3_NANO", 31.6), ("LLAMA_4_MAVERICK", 400.7)],
)
def test_only_the_layers_with_experts_are_counted_with_them(plan, name, billions):
    assert round(plan(getattr(released, name))["weight_bytes"] / 2e9, 1) == billions


@pytest.mark.parametrize("source", ["transformers", "config"])
def test_a_step_reads_the_active_experts_and_what_is_not_quantized(
    plan, without_transformers, source
):
    if source == "config":
        without_transformers()
    report = plan(released.GPT_OSS_20B, "--weights", "13.8GB")
    experts = 24 * 32 * 3 * 2880 * 2880 * 4.25 / 8
    attention, head = 24 * 2 * 2880 * 72 * 64 * 2, 201088 * 2880 * 2
    assert report["source"] == source
    assert report["weight_read_bytes"] == pytest.approx(experts / 8 + attention + head, rel=0.01)


_EXPERTS = SMALL | {"head_dim": 64, "num_experts_per_tok": 2, "tie_word_embeddings": False}


@pytest.mark.parametrize(
    "fields",
    [
        {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 128}
        | {"mlp_only_layers": [1], "decoder_sparse_step": 2},
        {"model_type": "llama4_text", "num_local_experts": 8, "intermediate_size_mlp": 256}
        | {"interleave_moe_layer_step": 2},
        {"model_type": "minimax_m3_vl_text", "num_local_experts": 8, "rotary_dim": 32}
        | {"dense_intermediate_size": 256, "shared_intermediate_size": 128}
        | {"mlp_layer_types": ["dense", "sparse"] * 2},
    ],
    ids=lambda fields: fields["model_type"],
)
def test_dense_layers_among_experts_are_estimated_as_they_are_counted(
    plan, without_transformers, fields
):
    counted = plan(_EXPERTS | fields)
    without_transformers()
    estimated = plan(_EXPERTS | fields)
    assert (counted["source"], estimated["source"]) == ("transformers", "config")
    for name in ("weight_bytes", "weight_read_bytes"):
        assert estimated[name] == pytest.approx(counted[name], rel=0.01)


def test_the_kv_is_planned_though_the_weights_cannot_be_counted(plan, command, tmp_path):
    report = plan(released.NEMOTRON_SUPER_49B)
    whole = plan(released.NEMOTRON_SUPER_49B, "--weights", "100GB")
    assert report.keys() == whole.keys()
    assert report["kv_bytes"] == 1000 * 49 * 4096
    assert report["compressed_bytes"] == whole["compressed_bytes"]
    assert (report["weight_bytes"], report["kv_share"], report["traffic"]) == (None, None, [])
    assert "block_configs" in report["not_modeled"][0]
    (tmp_path / "config.json").write_text(json.dumps(released.NEMOTRON_SUPER_49B))
    status, output, _ = command("plan", tmp_path, "--tokens", 1000)
    assert (status, "191 MiB" in output, "--weights" in output) == (0, True, True)


def test_looped_layers_are_read_only_from_a_config_that_counts_each_pass(
    plan, without_transformers
):
    without_transformers()
    config = PLAIN | {"model_type": "hrm_text", "H_cycles": 1, "L_cycles": 3}
    assert "H_cycles" in plan(config)
    assert plan(config | {"num_layers_per_stack": 1})["kv_bytes"] == 1000 * 4 * 1024


def test_a_size_is_spread_evenly_if_the_config_names_no_quantizer(plan):
    config = SMALL | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    whole, given = plan(config), plan(config, "--weights", "1MB")
    assert whole["weight_bytes"] - whole["weight_read_bytes"] == 2 * 256 * (4 * 6 * 3 * 64 + 999)
    assert given["weight_read_bytes"] == round(
        1e6 * whole["weight_read_bytes"] / whole["weight_bytes"]
    )


def test_recurrent_state_takes_room_in_each_sequence(command, tmp_path):
    model = tiny_model("qwen3_5_text")
    model.config.save_pretrained(tmp_path)
    cache = transformers.DynamicCache(config=model.config)
    forward(model, cache, tokens(20))
    state = cache.layers[0].conv_states[0].nbytes + cache.layers[0].recurrent_states[0].nbytes
    flags = ("--tokens", 20, "--hot-dtype", "f32", "--weights", "1MiB", "--memory", "2MiB")
    report = json.loads(command("plan", tmp_path, "--json", *flags)[1])
    assert report["state_bytes"] == state
    assert report["sequences"] == MIB // (report["kv_bytes"] + state)


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_the_text_model_of_a_larger_one_is_planned(plan, family):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    report = plan({"model_type": family, "text_config": SMALL | {"rope_parameters": rope}})
    assert (report["source"], report["kv_bytes"]) == ("transformers", 1000 * 4 * 512)
    matrices = 4 * 256 * (2 * 256 + 2 * 128 + 3 * 64) + 2 * 256 * 1000
    assert report["weight_bytes"] == pytest.approx(2 * matrices, rel=0.01)
    assert "beside its text model" in report["not_modeled"][0]


@pytest.mark.parametrize("source", ["transformers", "config"])
def test_a_share_is_of_the_bytes_that_the_library_counts(plan, without_transformers, source):
    kinds = ["sliding_attention", "full_attention"] * 2
    config = SMALL | {"model_type": "gemma3n_text", "head_dim": 64, "sliding_window": 64}
    config |= {"layer_types": kinds, "num_kv_shared_layers": 2}
    if source == "config":
        without_transformers()
    report = plan(config, "--tokens", 20000, "--weights", "1GB")
    layers = [
        kvtide.Layer(4, 2, 64, sliding_window=window, shares_layer=shared)
        for window, shared in [(64, None), (None, None), (64, 0), (None, 1)]
    ]
    cache = kvtide.Cache(layers, budget="10%", max_tokens=20000)
    assert (report["source"], report["kv_bytes"]) == (source, 20064 * 512)
    assert report["compressed_bytes"] == cache.stats().budget_bytes


def test_lossless_saves_nothing(plan):
    report = plan(SMALL, "--budget", "lossless")
    assert (report["compressed_bytes"], report["refusal"]) == (report["kv_bytes"], None)


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (SMALL | {"model_type": "deepseek_v4"}, [], "compressed"),
        (SMALL | {"head_dim": 1024}, [], "head_dim is 1024"),
        (SMALL, ["--budget", "1KiB"], "raise budget"),
    ],
)
def test_a_cache_that_kvtide_cannot_make_saves_nothing(plan, config, flags, cause):
    report = plan(config, *flags)
    assert cause in report["refusal"]
    assert cause in report["recommendation"]
    assert report["compressed_bytes"] == report["kv_bytes"]


def test_a_model_that_a_tidecache_refuses_is_planned_with_the_reason(plan):
    report = plan(PLAIN | {"model_type": "bloom"})
    assert "cannot serve BloomForCausalLM" in report["refusal"]
    assert report["compressed_bytes"] == report["kv_bytes"] // 10


def test_weights_that_fit_only_at_16_bits_are_pointed_out(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL), encoding="utf-8-sig")
    line = ("plan", tmp_path, "--tokens", 1000)
    assert "as float32: 4.73 MiB, which is more" in command(*line, "--memory", "4MiB")[1]
    assert "more than --memory" not in command(*line, "--memory", "5MiB")[1]


def test_energy_is_printed_only_for_the_nvm_format(command, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    line = ("plan", tmp_path, "--tokens", 1000)
    assert "pJ" not in command(*line)[1]
    assert "pJ" in command(*line, "--kv-types", "nvm4")[1]


@pytest.mark.parametrize("family", ["llama", "its_own"])
def test_code_that_a_config_names_is_never_run(command, tmp_path, family):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = SMALL | {"model_type": family, "auto_map": classes}
    config |= {"attn_implementation": "an-owner/a-kernel"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = json.loads(command("plan", tmp_path, "--tokens", 1000, "--json")[1])
    assert report["source"] == ("transformers" if family == "llama" else "config")
    assert not (tmp_path / "ran").exists()


def test_defaults_do_not_replace_the_fields_of_a_model_with_its_own_code(plan):
    config = {"model_type": "phi", "auto_map": {"AutoConfig": "own.Config"}}
    report = plan(config | {"n_layer": 4, "n_head": 4, "n_embd": 256}, "--weights", "1GB")
    assert report["kv_bytes"] == 1000 * 4 * 1024


@pytest.mark.parametrize("field", [{"return_dict": False}, {"output_router_logits": True}])
def test_what_a_model_returns_does_not_change_its_plan(plan, field):
    config = SMALL | {"model_type": "mixtral"}
    assert plan(config | field) == plan(config)


def test_a_config_that_transformers_cannot_run_is_read_with_the_reason(plan):
    report = plan(SMALL | {"model_type": "llama", "rope_scaling": {"type": "its_own"}})
    assert (report["source"], report["kv_bytes"]) == ("config", 1000 * 4 * 512)
    assert "its_own" in report["source_reason"]


def test_a_plain_config_is_planned_where_there_is_no_torch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"}))
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None, huggingface_hub=None)\n"
        "from kvtide._cli.main import main; sys.exit(main())"
    )
    line = [sys.executable, "-c", program, "plan", tmp_path, "--tokens", "1000", "--json"]
    report = json.loads(subprocess.run(line, capture_output=True, check=True).stdout)
    assert (report["source"], report["kv_bytes"]) == ("config", 1000 * 4 * 512)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("GEMMA_3_4B", "lacks num_attention_heads"),
        ("MIMO_V2_FLASH", "a mimo_v2_flash model"),
        ("DEEPSEEK_V4_FLASH", "index_head_dim"),
        ("LLAMA_4_SCOUT", "attention_chunk_size"),
    ],
)
def test_what_only_transformers_knows_is_refused_without_it(
    plan, without_transformers, name, cause
):
    without_transformers()
    error = plan(getattr(released, name), "--weights", "1GB")
    assert cause in error
    assert "pip install 'kvtide[hf]'" in error


def test_a_hub_model_is_planned_from_its_config(command):
    report = json.loads(command("plan", TRAINED_MODEL, "--json")[1])
    assert report["weight_bytes"] == 2 * 134_515_008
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
        (PLAIN | {"model_type": "llama", "head_dim": "big"}, [], "head_dim is 'big'"),
        (PLAIN | {"model_type": "llama", "num_hidden_layers": 10**6}, [], "the limit is 1024"),
        (PLAIN | {"kv_lora_rank": 512}, [], "lacks qk_rope_head_dim"),
        (PLAIN | {"model_type": "new", "swa_heads": 2}, [], "what the config's swa_heads does"),
        (PLAIN | {"block_configs": [{"attention": {"window_length": 8}}] * 4}, [], "window_length"),
        (
            PLAIN | {"block_configs": [{"attention": {"n_heads_in_group": 3}}] * 4},
            [],
            "must divide",
        ),
        (PLAIN | {"model_type": "bert"}, [], "no layer with a KV cache"),
        ({"model_type": "t5"}, [], "encoder-decoder"),
        (SMALL | {"quantization_config": {"bits": 4}}, [], "quantized; give the weights' size"),
        (PLAIN | {"layer_types": ["odd"] * 4}, [], "a layer of type 'odd'"),
        (PLAIN, ["--weights", "heavy"], "--weights"),
        (PLAIN, ["--weights", "1GB", "--kv-types", "q3"], "use one of"),
        (PLAIN, ["--weights", "1GB", "--budget", "x%"], "budget"),
        ([], [], "a JSON object"),
    ],
)
def test_bad_input_is_named(plan, config, flags, cause):
    assert cause in plan(config, *flags)
