"""Each kind of layer holds a tight budget, and what cannot be served is refused by name."""

import types

import pytest
import torch
from vllm.config import AttentionConfig
from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_spec_kind

from engines import assert_all_is_free, greedy, prompts, settle
from kvtide._profile import HeadWeights, LayerProfile, Profile
from kvtide.vllm._batch import Batch
from kvtide.vllm._install import choose_gpu_backends
from tiny_models import Tiny, text, tiny_engine

# The KV heads and key size of each layer that has keys of its own, and a tight budget in KiB.
TIGHT = {
    "latent": ([(1, 16)] * 4, 192),
    "gemma4": ([(2, 32), (1, 512)] * 2, 1024),
    "chunked": ([(2, 32)] * 4, 192),
    "falcon_h1": ([(2, 32)] * 4, 256),
    "zamba2": ([(4, 64)] * 3, 768),
}


@pytest.mark.parametrize("kind", TIGHT)
def test_a_tight_budget_is_held_with_a_profile(kind, tmp_path, monkeypatch):
    shapes, kibibytes = TIGHT[kind]
    layers = [
        LayerProfile(i, size, [HeadWeights(1, 1, 1)] * heads)
        for i, (heads, size) in enumerate(shapes)
    ]
    Profile("any", "tide4", [], layers).write(profile := tmp_path / "profile.json")
    order, attend = [], Batch.attend

    def record(batch, layer, *rest):
        order.append(layer)
        attend(batch, layer, *rest)

    monkeypatch.setattr(Batch, "attend", record)
    reuses = kind not in ("falcon_h1", "zamba2")  # To keep their states, vLLM needs Triton.
    settings = {
        "KVTIDE_PROFILE": profile,
        "dtype": "bfloat16" if kind == "latent" else "float32",
        "enable_prefix_caching": reuses,
    }
    with tiny_engine(Tiny(kind, tmp_path), f"{kibibytes}KiB", 8 << 20, **settings) as llm:
        inner, most, answers = llm.llm_engine, 0, []
        for i in range(2):
            inner.add_request(str(i), prompts([*text(800, 0), i])[0], greedy(8))
        while inner.has_unfinished_requests():
            answers += [output for output in inner.step() if output.finished]
            (stats,) = llm.collective_rpc("kvtide_stats")
            held = stats["hot_bytes"] + stats["warm_bytes"] + stats["overhead_bytes"]
            most = max(most, held / max(1, stats["caches"]))
        assert kibibytes << 9 < most <= kibibytes << 10
        assert [answer.num_cached_tokens for answer in answers] == [0, 800 * reuses]
        assert [len(answer.outputs[0].token_ids) for answer in answers] == [8, 8]
        (stats,) = settle(llm)
        assert stats["restarts"] == stats["failures"] == 0 < stats["demotions"]
        assert_all_is_free(llm)
    # A profile and KVTIDE_KV_TYPES list the layers as they run.
    count = max(order) + 1
    assert order == list(range(count)) * (len(order) // count)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("sparse", {}, r"sparse attention, whose indexer picks the tokens \(index_topk\)"),
        ("gemma4", {"kv_sharing_fast_prefill": True}, "turn --kv-sharing-fast-prefill off"),
        ("latent", {"attention_backend": "TRITON_MLA"}, "choose no attention backend"),
        ("latent", {"attention_config": {"use_non_causal": True}}, "turn use_non_causal off"),
        ("latent", {"dtype": "bfloat16", "KVTIDE_HOT_DTYPE": "f32"}, "raise --block-size"),
    ],
    ids=["sparse", "fast prefill", "backend", "not causal", "small blocks"],
)
def test_what_the_layers_cannot_take_is_refused_at_start_up(kind, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message), tiny_engine(Tiny(kind, tmp_path), **settings):
        pass


def test_the_fusion_that_would_leave_latent_keys_unrotated_is_off_and_refused(tmp_path):
    from vllm import EngineArgs

    from kvtide.vllm._config import check_config

    arguments = EngineArgs(Tiny("latent", tmp_path).path, skip_tokenizer_init=True)
    config = arguments.create_engine_config()
    assert arguments.compilation_config.pass_config.fuse_rope_kvcache_cat_mla is False
    config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = True  # A CPU would unset it.
    with pytest.raises(ValueError, match="turn fuse_rope_kvcache_cat_mla off"):
        check_config(config)


@pytest.mark.parametrize(("latent", "head_size"), [(True, 576), (False, 512)])
def test_the_backends_chosen_for_a_gpu_pass_vllms_checks(latent, head_size):
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    choose_gpu_backends(config := AttentionConfig())
    kind = get_attn_spec_kind(use_mla=latent, has_sliding_window=False, attn_type="decoder")
    backend = config.backend_per_kind.get(kind.value, config.backend).get_class()
    wanted = AttentionSelectorConfig(head_size, torch.bfloat16, "auto", None, use_mla=latent)
    hopper = types.SimpleNamespace(major=9, minor=0)
    assert backend.__module__.startswith("kvtide.")
    assert backend.validate_configuration(device_capability=hopper, **wanted._asdict()) == []
