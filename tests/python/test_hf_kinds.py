"""Latent, chunked, sharing and hybrid layers; test_hf_families.py compares them with stock."""

import pytest
import torch

from helpers import LowRank, ample, assert_near, forward, stock, tiny_model, tokens
from kvtide.hf import TideCache
from kvtide.hf._runner import stock_bytes

KINDS = ["deepseek_v3", "llama4_text", "gemma4_text", "falcon_h1"]


@pytest.mark.parametrize("family", KINDS)
def test_a_tight_cache_forks_and_is_saved(family, tmp_path):
    model = tiny_model(family)
    cache, loaded = (TideCache(model, "100%", max_tokens=200, probe=False) for _ in range(2))
    forward(model, cache, tokens(600), 150)
    assert cache.stats().warm_windows + cache.stats().cold_windows > 0
    cache.save(tmp_path / "talk")
    loaded.load(tmp_path / "talk")
    first, *others = (forward(model, one, tokens(6), 2) for one in (cache.fork(), cache, loaded))
    assert all(first.equal(other) for other in others)
    assert cache.stats().peak_bytes <= cache.stats().budget_bytes


@pytest.mark.parametrize("family", KINDS[:3])
def test_a_crop_goes_back_as_far_as_it_was_told_to_keep(family):
    model, ids = tiny_model(family), tokens(200)
    cache = ample(model, rewind_tokens=150)
    forward(model, cache, torch.cat([ids[:, :65], tokens(135, 1)], 1), 50)
    cache.crop(-135)
    assert_near(forward(model, cache, ids[:, 65:]), forward(model, None, ids)[:, 65:])


@pytest.mark.parametrize("family", KINDS)
def test_a_share_is_of_what_the_stock_cache_holds(family):
    model = tiny_model(family)
    forward(model, theirs := stock(model), tokens(1000))
    budget = TideCache(model, "100%", max_tokens=1000, probe=False).stats().budget_bytes
    assert budget == pytest.approx(stock_bytes(theirs), rel=0.005)


def test_heads_of_512_are_served():
    model, ids = tiny_model("gemma4_text", global_head_dim=512), tokens(50)
    cache = ample(model)
    assert_near(forward(model, cache, ids, 7), forward(model, None, ids))
    assert cache.sequences[0].read(3)[0].keys.shape == (50, 512)


def test_sharing_layers_see_every_query_whatever_logits_are_kept():
    model, ids = tiny_model("gemma4_text"), tokens(50)
    last = forward(model, ample(model), ids, logits_to_keep=2)
    assert_near(last, forward(model, None, ids)[:, -2:])


def test_latents_are_held_once_and_never_expanded(monkeypatch):
    model = tiny_model("deepseek_v3")
    forward(model, theirs := stock(model), tokens(30))
    monkeypatch.setattr(type(model.model.layers[0].self_attn), "expand_kv", pytest.fail)
    model = tiny_model("deepseek_v3")
    forward(model, ours := ample(model), tokens(30), 7)
    (head,) = ours.sequences[0].read(1)
    assert_near(torch.tensor(head.values), theirs.layers[1].keys[0, 0])
    assert_near(torch.tensor(head.keys), theirs.layers[1].values[0, 0])


class EightBits(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.step = linear.weight.abs().max().item() / 127
        self.register_buffer("weight", (linear.weight / self.step).round().to(torch.int8))

    def forward(self, x):
        return x @ self.weight.to(x.dtype).T * self.step


def with_bias(linear):
    linear.bias = torch.nn.Parameter(torch.randn(linear.out_features))
    return linear


def hooked(linear):
    linear.register_forward_hook(lambda *call: 2 * call[2] + 1)
    return linear


@pytest.mark.parametrize("change", [with_bias, hooked, LowRank, EightBits])
def test_any_linear_up_projection_is_absorbed_as_it_is_now(change):
    model = tiny_model("deepseek_v3")
    ours, theirs, attention = ample(model), stock(model), model.model.layers[0].self_attn

    def compare():
        assert_near(*(forward(model, cache, tokens(9), 4) for cache in (ours, theirs)))

    compare()
    attention.kv_b_proj = change(attention.kv_b_proj)
    compare()
    for weights in attention.kv_b_proj.state_dict().values():
        weights.data.neg_()
    compare()


def test_an_up_projection_that_is_not_linear_is_refused():
    model = tiny_model("deepseek_v3")
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *call: call[2].tanh())
    with pytest.raises(ValueError, match="kv_b_proj, is not linear"):
        ample(model)


def test_layers_with_no_cache_pass_through():
    settings = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1}
    model = tiny_model("nemotron_h", hybrid_override_pattern="M-*-", head_dim=16, **settings)
    cache, ids = ample(model), tokens(30)
    assert_near(forward(model, cache, ids[:, :29]), forward(model, None, ids)[:, :29])
    assert_near(forward(model, cache.fork(), ids[:, 29:]), forward(model, None, ids)[:, 29:])
