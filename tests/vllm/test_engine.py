"""The plugin under vLLM's real scheduler, against transformers."""

import os
import subprocess
import sys

import pytest
import torch
from vllm import SamplingParams

from engines import HANDBOOK, MODEL, engine
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

TIGHT = "4608KiB"  # A tenth of 2,048 tokens.


@pytest.fixture(scope="module")
def runner():
    return Runner.load(MODEL)


@pytest.fixture(scope="module")
def text(runner):
    return runner.encode(HANDBOOK)


def greedy(count, **options):
    return SamplingParams(temperature=0, max_tokens=count, **options)


def prompts(*token_lists):
    return [{"prompt_token_ids": tokens} for tokens in token_lists]


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def assert_all_is_free(llm):
    llm.llm_engine.step()  # It tells the worker of the last requests.
    assert scheduler(llm).kv_cache_manager.usage == 0
    assert llm.collective_rpc("kvtide_stats")[0]["caches"] == 0


def test_mixed_batches_preemption_and_aborts_give_transformers_tokens(runner, text):
    lists = [
        text[start : start + size] for start, size in ((0, 290), (400, 7), (500, 90), (700, 58))
    ]
    expected = [runner.answer(runner.stock_cache(), tokens, 40) for tokens in lists]
    with engine("200%", 23, max_model_len=384, max_num_batched_tokens=64) as llm:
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
        with engine(TIGHT, cls.POOL_BLOCKS) as llm:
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


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"enable_prefix_caching": True}, "add --no-enable-prefix-caching"),
        ({"enforce_eager": False}, "add --enforce-eager"),
        ({"worker_cls": "auto"}, "add --worker-cls kvtide.vllm.Worker"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(settings, remedy):
    with pytest.raises(ValueError, match=remedy), engine("10%", 64, **settings):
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
