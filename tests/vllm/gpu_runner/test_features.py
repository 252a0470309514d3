"""With an ample budget, each of vLLM's features gives transformers' tokens, alone and together."""

import json

import pytest
import safetensors.torch
import torch
from vllm.compilation import backends
from vllm.lora.request import LoRARequest

from conversations import DOCUMENT, EVERYTHING, ask, converse
from engines import assert_all_is_free, greedy, prompts, scheduler, settle
from kvtide._profile import HeadWeights, LayerProfile, Profile
from tiny_models import NGRAM, Tiny, text, tiny_engine


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("plain", {"async_scheduling": False}),
        ("plain", {"async_scheduling": True}),
        ("plain", {"async_scheduling": False, "speculative_config": NGRAM}),
        ("plain", {"KVTIDE_BACKING": "memory"}),
        ("plain", {"tensor_parallel_size": 2}),
        ("sliding", {}),
        ("uneven_heads", {}),
        ("uneven_heads", EVERYTHING),
    ],
    ids=str,
)
def test_prefixes_are_reused_to_the_token(kind, settings, tmp_path):
    tiny = Tiny(kind, tmp_path)
    with tiny_engine(tiny, **settings) as llm:
        # An answer's last token is sampled, and never read.
        assert converse(llm, tiny) == ([0, 300, 300], 329, 350)


@pytest.mark.parametrize("settings", [{"async_scheduling": False}, EVERYTHING], ids=str)
def test_a_hybrid_reuses_prefixes_where_its_states_are_kept(settings, tmp_path):
    tiny = Tiny("hybrid", tmp_path)
    with tiny_engine(tiny, **settings) as llm:
        at_once, next_turn, edited = converse(llm, tiny)
        assert at_once == [0, 288, 288]
        assert 288 <= next_turn <= edited


@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_with_prefix_caching_off_nothing_is_reused(kind, tmp_path):
    tiny = Tiny(kind, tmp_path)
    with tiny_engine(tiny, enable_prefix_caching=False) as llm:
        assert converse(llm, tiny) == ([0, 0, 0], 0, 0)


def test_drafts_are_both_accepted_and_rejected_while_steps_overlap(tmp_path):
    tiny = Tiny("sliding", tmp_path)
    settings = {"async_scheduling": True, "speculative_config": NGRAM, "disable_log_stats": False}
    with tiny_engine(tiny, KVTIDE_RECENT_TOKENS=1, **settings) as llm:
        assert type(scheduler(llm)).__name__ == "AsyncScheduler"
        ask(llm, tiny, *(text(200, seed) for seed in range(6)))
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
        accepted = counts["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]


def test_attention_lies_outside_the_compiled_pieces(tmp_path, monkeypatch):
    pieces, split = [], backends.split_graph

    def record(*arguments):
        whole, found = split(*arguments)
        pieces.extend(found)
        return whole, found

    monkeypatch.setattr(backends, "split_graph", record)
    monkeypatch.setenv("VLLM_DISABLE_COMPILE_CACHE", "1")
    tiny = Tiny("plain", tmp_path, seed=1)
    with tiny_engine(tiny, enforce_eager=False) as llm:
        ask(llm, tiny, DOCUMENT)
    attending = [piece for piece in pieces if "unified_attention" in piece.graph.code]
    assert len(attending) == 4 < len(pieces)
    assert all(piece.is_splitting_graph for piece in attending)


def test_a_long_prompt_does_not_keep_a_short_prefix_from_being_shared(tmp_path):
    """A sliding layer cannot go back so far, so the second request marks where they part."""
    tiny = Tiny("sliding", tmp_path)
    with tiny_engine(tiny) as llm:
        reused = [ask(llm, tiny, [*DOCUMENT[:100], i, *text(200, i)])[1] for i in range(3)]
        assert reused == [[0], [0], [96]]


def test_ranks_that_repeat_a_kv_head_each_have_the_whole_budget(tmp_path):
    def held_bytes(kind):
        with tiny_engine(Tiny(kind, tmp_path), "256KiB", tensor_parallel_size=2) as llm:
            llm.generate(prompts(text(900, 0)), greedy(1))
            return [stats["held_bytes"] for stats in settle(llm)]

    assert all(64 << 10 < held <= 160 << 10 for held in held_bytes("plain"))
    assert all(160 << 10 < held <= 288 << 10 for held in held_bytes("one_kv_head"))


def test_requests_share_the_limit_of_a_backing_store(tmp_path):
    limit, most = 1 << 20, 0
    settings = {"KVTIDE_BACKING": tmp_path, "KVTIDE_BACKING_LIMIT": limit}
    with tiny_engine(Tiny("plain", tmp_path), "25%", **settings) as llm:
        for i in range(4):
            llm.llm_engine.add_request(str(i), prompts(text(800, i))[0], greedy(30))
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            most = max(most, llm.collective_rpc("kvtide_stats")[0]["backing_bytes"])
        assert 0.9 * limit < most <= limit
        assert settle(llm)[0]["recalls"] > 0
        # An idle checkpoint's exact pages give way, but not while they serve a request.
        shared = [[*text(600, 9), i, *text(9, i)] for i in range(3)]
        outputs = llm.generate(prompts(*shared), greedy(4))
        assert [output.num_cached_tokens for output in outputs] == [0, 600, 600]
        assert_all_is_free(llm)


def write_adapter(tiny, folder, seed):
    """Writes a LoRA adapter of the first layer's keys, and merges it into `tiny`."""
    torch.manual_seed(seed)
    down, up = torch.randn(8, 128) / 8, torch.randn(64, 8) / 2
    name = "base_model.model.model.layers.0.self_attn.k_proj"
    weights = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["k_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with torch.no_grad():
        tiny.model.model.layers[0].self_attn.k_proj.weight += up @ down
    return tiny


def write_profile(tiny, path):
    kinds = getattr(tiny.model.config, "layer_types", None) or ["attention"] * 4
    heads = [HeadWeights(1, 1, 1)] * 2
    layers = [LayerProfile(i, 32, heads) for i, kind in enumerate(kinds) if kind != "conv"]
    Profile("any", "tide4", [], layers).write(path)
    return path


class TestNothingCrosses:
    def test_salts(self, tmp_path):
        tiny = Tiny("plain", tmp_path)
        with tiny_engine(tiny) as llm:
            reused = [ask(llm, tiny, DOCUMENT, cache_salt=salt)[1] for salt in "aba"]
            assert reused == [[0], [0], [299]]

    def test_embeddings(self, tmp_path):
        """Their token ids are placeholders, so like images they match only by hash."""
        tiny = Tiny("plain", tmp_path)
        with tiny_engine(tiny, enable_prompt_embeds=True) as llm:
            for tokens, reused in ((DOCUMENT, 0), (DOCUMENT[:110] + text(50, 1), 96)):
                embeddings = tiny.model.get_input_embeddings()(torch.tensor(tokens)).detach()
                (output,) = llm.generate({"prompt_embeds": embeddings}, greedy(20))
                assert list(output.outputs[0].token_ids) == tiny.greedy(tokens, 20)
                assert output.num_cached_tokens == reused

    def test_adapters_even_one_loaded_anew_under_its_name(self, tmp_path):
        base, folder = Tiny("plain", tmp_path), tmp_path / "adapter"
        with tiny_engine(base, enable_lora=True) as llm:
            ask(llm, base, DOCUMENT)
            for number in (1, 2):
                merged = write_adapter(Tiny("plain", tmp_path / "copy"), folder, number)
                adapter = LoRARequest("adapter", number, str(folder))
                for reused in (0, 299):
                    (output,) = llm.generate(prompts(DOCUMENT), greedy(20), lora_request=adapter)
                    assert list(output.outputs[0].token_ids) == merged.greedy(DOCUMENT, 20)
                    assert output.num_cached_tokens == reused

    @pytest.mark.parametrize("kind", ["plain", "hybrid"])
    def test_weights(self, kind, tmp_path):
        old, new = Tiny(kind, tmp_path), Tiny(kind, tmp_path, seed=1)
        with tiny_engine(old, KVTIDE_PROFILE=write_profile(old, tmp_path / "profile.json")) as llm:
            ask(llm, old, DOCUMENT)
            llm.collective_rpc("reload_weights", kwargs={"weights_path": new.path})
            assert ask(llm, new, DOCUMENT)[1] == [0]
            assert ask(llm, new, DOCUMENT)[1] >= [288]
