"""The plugin under vLLM's real scheduler, against transformers."""

import os
import subprocess
import sys

import pytest
import torch
from vllm.config import KVEventsConfig

from engines import (
    BLOCK_BYTES,
    HANDBOOK,
    MODEL,
    assert_all_is_free,
    engine,
    greedy,
    prompts,
    scheduler,
    settle,
)
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

TIGHT = "4608KiB"  # A tenth of 2,048 tokens.
OLD_FLAGS = {"worker_cls": "kvtide.vllm.Worker", "enable_prefix_caching": False}


@pytest.fixture(scope="module")
def runner():
    return Runner.load(MODEL)


@pytest.fixture(scope="module")
def text(runner):
    return runner.encode(HANDBOOK)


def test_mixed_batches_preemption_and_aborts_give_transformers_tokens(runner, text):
    lists = [
        text[start : start + size] for start, size in ((0, 290), (400, 7), (500, 90), (700, 58))
    ]
    expected = [runner.answer(runner.stock_cache(), tokens, 40) for tokens in lists]
    with engine(
        MODEL, "200%", 24 * BLOCK_BYTES, max_model_len=384, max_num_batched_tokens=64, **OLD_FLAGS
    ) as llm:
        inner, requests = llm.llm_engine, {}
        for name, prompt in enumerate(prompts(*lists)):
            inner.add_request(str(name), prompt, greedy(40))
        inner.add_request("doomed", prompts(text[:20])[0], greedy(300, ignore_eos=True))
        answers = {}
        while inner.has_unfinished_requests():
            requests |= scheduler(llm).requests
            for output in inner.step():
                if output.request_id == "doomed":
                    inner.abort_request(["doomed"])
                elif output.finished:
                    answers[int(output.request_id)] = list(output.outputs[0].token_ids)
        assert [answers[i] for i in range(4)] == expected
        assert sum(request.num_preemptions for request in requests.values()) > 0
        assert_all_is_free(llm)


class TestUnderATightBudget:
    POOL_BLOCKS = 64  # At 16 bits, one request of 2,048 tokens.

    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls):
        with engine(MODEL, TIGHT, cls.POOL_BLOCKS * BLOCK_BYTES) as llm:
            yield llm

    def test_log_probabilities_are_those_of_tidecache(self, llm, runner, text):
        (output,) = llm.generate(prompts(text[:1024]), greedy(16, logprobs=5, ignore_eos=True))
        gaps = {}
        for name, cache in (
            ("ours", TideCache(runner.model, TIGHT, probe=False)),
            ("stock", runner.stock_cache()),
        ):
            runner.read(cache, text[:768], 256, lambda _: None)
            fed, gaps[name] = text[768:1024], []
            for token, top in zip(
                output.outputs[0].token_ids, output.outputs[0].logprobs, strict=True
            ):
                expected = runner.step(cache, fed)[0].log_softmax(0)
                gaps[name] += [abs(entry.logprob - expected[i]) for i, entry in top.items()]
                fed = [token]
        ours, stock = (float(torch.tensor(gaps[name]).mean()) for name in ("ours", "stock"))
        print(
            f"mean gap in log-probability: {ours:.4f} to TideCache, {stock:.4f} to the stock cache"
        )
        assert ours < 0.03
        assert ours < stock / 2

    def test_a_prompt_that_the_pool_could_not_hold_is_recalled(self, llm, runner, text):
        fact = "\nThe secret code for heron is"
        tokens = [*text[:2000], *runner.encode(f"{fact} 482913.\n"), *text[2000:], *reversed(text)]
        tokens = tokens[: 4096 - len(runner.encode(fact))] + runner.encode(fact)
        (output,) = llm.generate(prompts(tokens), greedy(8))
        assert "482913" in output.outputs[0].text

    def test_six_times_as_many_requests_run_at_once(self, llm, text):
        inner, most = llm.llm_engine, 0
        for i in range(6):
            inner.add_request(str(i), prompts(text[i : i + 2048])[0], greedy(100, ignore_eos=True))
        while inner.has_unfinished_requests() and most < 6:
            inner.step()
            most = max(most, sum(r.num_computed_tokens >= 2048 for r in scheduler(llm).running))
        assert most == 6
        (stats,) = llm.collective_rpc("kvtide_stats")
        assert stats["demotions"] > 0 < stats["warm_bytes"] < 6 * 4608 * 1024
        inner.abort_request([str(i) for i in range(6)])
        assert_all_is_free(llm)


@pytest.mark.parametrize("budget", ["10%", "110%"])
def test_sixteen_requests_read_one_document_once_and_share_its_pages(budget, runner, text):
    document = [*text, *reversed(text)][:4096]
    questions = [runner.encode(f"{chr(65 + i)}) What does part {i} say?") for i in range(16)]
    with engine(MODEL, budget, 512 * BLOCK_BYTES, max_num_batched_tokens=2048) as llm:
        inner, cached, most = llm.llm_engine, {}, {"caches": 0}
        for i, question in enumerate(questions):
            inner.add_request(str(i), prompts(document + question)[0], greedy(16, ignore_eos=True))
        while inner.has_unfinished_requests():
            cached |= {output.request_id: output.num_cached_tokens for output in inner.step()}
            if (stats := llm.collective_rpc("kvtide_stats")[0])["caches"] >= most["caches"]:
                most = stats
        assert sorted(cached.values()) == [0] + [4096] * 15
        copies = most["hot_bytes"] + most["warm_bytes"] + most["overhead_bytes"]
        print(f"the pool holds {most['held_bytes'] / copies:.1%} of sixteen copies")
        assert most["caches"] == 16
        assert most["held_bytes"] < copies / 2
        assert settle(llm)[0]["restarts"] == 0
        assert_all_is_free(llm)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"worker_cls": "vllm.v1.worker.cpu_worker.CPUWorker"}, "give no --worker-cls"),
        ({"pipeline_parallel_size": 2}, "use no pipeline or context parallelism"),
        ({"kv_offloading_size": 1}, "use no other KV connector or offloading"),
        ({"kv_cache_dtype": "fp8"}, "use KVTIDE_KV_TYPES"),
        ({"kv_events_config": KVEventsConfig(True, "null")}, "turn KV cache events off"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(settings, remedy):
    with (
        pytest.raises(ValueError, match=remedy),
        engine(MODEL, "10%", 64 * BLOCK_BYTES, **settings),
    ):
        pass


def test_another_version_is_refused(monkeypatch):
    from kvtide.vllm import _register

    monkeypatch.setattr("vllm.__version__", "0.36.0")
    with pytest.raises(RuntimeError, match=r"but this is 0\.36\.0"):
        _register()


def test_unasked_it_changes_nothing():
    program = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends;"
        "assert 'kvtide.vllm' in sys.modules and not Backends.CPU_ATTN.is_overridden()"
    )
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"KVTIDE_BUDGET": ""}, check=True
    )
