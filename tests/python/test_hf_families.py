"""TideCache against the stock cache, family by family."""

import pytest
import torch
import transformers

from helpers import FAMILIES, ample, forward, generate, left_pad, tiny_model, tokens
from kvtide.hf import TideCache


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_stock_in_any_chunks(family):
    model, ids = tiny_model(family), tokens(100)
    expected = forward(model, None, ids)
    for chunk in (1, 7, 16, 17, 100):
        torch.testing.assert_close(
            forward(model, ample(model), ids, chunk), expected, atol=1e-3, rtol=0
        )
    # The model still works with other caches.
    torch.testing.assert_close(forward(model, None, ids), expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prefill_chunk_size": 16}], ids=str)
def test_padded_generation_matches_stock(family, options):
    model, ids = tiny_model(family), left_pad([tokens(5), tokens(61, seed=1)])
    expected = generate(model, None, ids, 10, **options)
    assert generate(model, ample(model), ids, 10, **options).equal(expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("policy", ["adaptive", "qevict"])
def test_generates_under_a_tight_budget(family, policy):
    model = tiny_model(family)
    cache = TideCache(model, "100%", max_tokens=160, policy=policy)
    assert generate(model, cache, tokens(500), 40).shape == (1, 540)
    stats = cache.stats()
    assert stats.tokens_seen == cache.get_seq_length() == 539
    assert stats.warm_windows + stats.cold_windows > 0
    assert policy == "qevict" or stats.peak_bytes <= stats.budget_bytes


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_recurrent_layers_use_no_budget(family):
    model = tiny_model(family)
    cache = TideCache(model, "100%", max_tokens=1000)
    head_dim = FAMILIES[family].get("head_dim", 16)
    assert cache.stats().budget_bytes == 1000 * 2 * head_dim * 4
    stock = transformers.DynamicCache(config=model.config)
    assert type(cache.layers[0]) is type(stock.layers[0])
    first = forward(model, cache, tokens(50))
    cache.reset()
    assert forward(model, cache, tokens(50)).equal(first)


def test_state_that_a_model_keeps_in_its_modules_goes_with_each_conversation(tmp_path):
    model = tiny_model("recurrent_gemma", num_hidden_layers=3, attention_window_size=24)
    ids, other = tokens(40), tokens(30, seed=1)
    expected = forward(model, None, ids, use_cache=False)[:, 30:]
    cache, loaded = ample(model), ample(model)
    forward(model, cache, ids[:, :30])
    fork = cache.fork()
    cache.save(tmp_path / "saved")
    loaded.load(tmp_path / "saved")
    with pytest.raises(ValueError, match="recurrent state cannot go back"):
        cache.crop(-1)
    for each in (cache, fork, loaded):
        forward(model, ample(model), other)
        logits = forward(model, each, ids[:, 30:], 1)
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_beams_take_the_state_of_the_modules_with_them():
    model, ids = tiny_model("recurrent_gemma", num_hidden_layers=3), tokens(20, rows=2)
    expected, cache = forward(model, None, ids.flip(0), use_cache=False)[:, 19:], ample(model)
    forward(model, cache, ids[:, :19])
    cache.reorder_cache(torch.tensor([1, 0]))
    logits = forward(model, cache, ids.flip(0)[:, 19:])
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def test_any_other_model_with_state_in_its_modules_is_refused():
    model = tiny_model()
    model.model.layers[0].conv_state = None
    with pytest.raises(ValueError, match="recurrent state in its modules"):
        TideCache(model, "1GiB")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_models_keep_their_type(dtype):
    model, ids = tiny_model().to(dtype), tokens(60)
    cache = TideCache(model, "1MiB")
    torch.testing.assert_close(
        forward(model, cache, ids, 7), forward(model, None, ids), atol=0.2, rtol=0
    )
    assert cache.sequences[0].tiers(0)[0][0].key_type == (
        "bf16" if dtype == torch.bfloat16 else "f16"
    )


@pytest.mark.parametrize("family", ["llama", "gpt_neox", "gemma3_text"])
def test_qevict_undoes_the_models_own_rope(family):
    # One repeated token gives the first layer constant keys before RoPE, which int2 codes exactly.
    model, ids = tiny_model(family), torch.full((1, 200), 7)
    coded, exact = (
        TideCache(model, "100%", max_tokens=2000, policy="fixed", kv_types="int2"),
        ample(model),
    )
    for cache in (coded, exact):
        forward(model, cache, ids)
    assert coded.stats().warm_windows > 0
    ours, theirs = (cache.sequences[0].read(0)[0].keys for cache in (coded, exact))
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("deepseek_v32", FAMILIES["deepseek_v3"] | {"index_n_heads": 2}, "sparse indexer"),
        ("diffllama", {}, "changes its values after caching"),
        ("doge", {}, "own attention mask"),
        # In transformers 5.17 it has no causal mask at all.
        (
            "moshi",
            {"sliding_window": 24, "ffn_dim": 64},
            "drops tokens that its mask|own attention",
        ),
        ("minimax", {"num_local_experts": 2}, "a cache of its own kind"),
        ("bloom", {}, "ALiBi biases, and its attention function cannot be replaced"),
        ("mamba", {}, "no KV cache"),
        ("llama", {"head_dim": 520}, "head_dim is 520"),
    ],
)
def test_an_unsupported_model_is_refused_at_construction(family, settings, cause):
    model = tiny_model(family, **settings)
    expected = forward(model, None, tokens(5))
    with pytest.raises(ValueError, match=cause):
        TideCache(model, "1GiB")
    assert forward(model, None, tokens(5)).equal(expected)
