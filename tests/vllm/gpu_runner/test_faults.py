"""A fault costs time, or one request, and never a wrong token or the engine."""

import collections
import os
import random
import time

import pytest

from engines import assert_all_is_free, greedy, prompts, scheduler, settle
from tiny_models import NGRAM, POISON, Tiny, text, tiny_engine

SOAK_SECONDS = float(os.environ.get("KVTIDE_TEST_SOAK_SECONDS", "20"))
DOCUMENT = text(300, 0)
KINDS = pytest.mark.parametrize(
    ("kind", "overlap"), [("plain", False), ("plain", True), ("hybrid", True)]
)


def run(llm, token_lists, count=20):
    """Each request's last output."""
    inner, last = llm.llm_engine, {}
    for i, prompt in enumerate(prompts(*token_lists)):
        inner.add_request(str(i), prompt, greedy(count))
    while inner.has_unfinished_requests():
        last |= {int(output.request_id): output.outputs[0] for output in inner.step()}
    return [last[i] for i in range(len(token_lists))]


def assert_right(llm, tiny, token_lists, count=20):
    answers = [list(output.token_ids) for output in run(llm, token_lists, count)]
    assert answers == [tiny.greedy(tokens, count) for tokens in token_lists]


@KINDS
def test_a_nan_fails_its_request_alone(kind, overlap, tmp_path):
    tiny = Tiny(kind, tmp_path)
    good = [text(50, 1), DOCUMENT + text(5, 2), DOCUMENT + text(40, 3)]
    with tiny_engine(tiny, async_scheduling=overlap) as llm:
        # The last two wait for it to read the document.
        outputs = run(llm, [good[0], [*DOCUMENT, POISON], *good[1:]])
        bad = outputs.pop(1)
        assert (bad.finish_reason, list(bad.token_ids)) == ("error", [])
        assert [list(output.token_ids) for output in outputs] == [tiny.greedy(t, 20) for t in good]
        assert settle(llm)[0]["failures"] == 1
        assert_all_is_free(llm)


@KINDS
def test_a_checkpoint_that_is_gone_is_read_again(kind, overlap, tmp_path):
    tiny = Tiny(kind, tmp_path)
    with tiny_engine(tiny, async_scheduling=overlap) as llm:
        assert_right(llm, tiny, [DOCUMENT])
        settle(llm)
        llm.collective_rpc(lambda worker: worker._caches._checkpoints.clear())
        assert_right(llm, tiny, [DOCUMENT + text(40, i) for i in range(3)])
        assert settle(llm)[0]["restarts"] > 0
        assert_all_is_free(llm)


@pytest.mark.parametrize("overlap", [False, True])
def test_requests_that_the_ledger_should_not_have_admitted_run_later(overlap, tmp_path):
    tiny = Tiny("plain", tmp_path)
    settings = {"async_scheduling": overlap, "max_model_len": 512}
    with tiny_engine(tiny, pool_bytes=1 << 20, **settings) as llm:
        scheduler(llm).kv_cache_manager._ledger._blocks *= 100
        assert_right(llm, tiny, [text(400, i) for i in range(6)], 40)
        assert settle(llm)[0]["restarts"] > 0
        assert_all_is_free(llm)


def test_requests_go_on_after_the_worker_has_given_up_its_memory(tmp_path):
    tiny = Tiny("plain", tmp_path)
    with tiny_engine(tiny) as llm:
        llm.llm_engine.add_request("0", prompts(DOCUMENT)[0], greedy(20))
        for _ in range(6):
            llm.llm_engine.step()
        llm.collective_rpc("sleep")
        assert llm.collective_rpc("kvtide_stats")[0]["held_bytes"] == 0
        (output,) = llm.wait_for_completion(use_tqdm=False)
        assert list(output.outputs[0].token_ids) == tiny.greedy(DOCUMENT, 20)


def test_a_request_that_cannot_fit_fails_alone(tmp_path):
    tiny = Tiny("plain", tmp_path)

    def take_most_of_the_pool(worker):
        from kvtide import _core

        worker.hog = _core.Cache.create(worker._options, worker._pool)
        arrays = [tiny.model.lm_head.weight.new_zeros(500, heads, 32) for heads in (4, 2, 2, 4)]
        for layer in range(4):
            assert not worker._pool.attend(layer, [(worker.hog, *arrays)], 0)

    with tiny_engine(tiny, pool_bytes=768 << 10, max_model_len=512) as llm:
        llm.collective_rpc(take_most_of_the_pool)
        long, short = run(llm, [text(450, 0), text(40, 1)])
        assert long.finish_reason == "error"
        assert list(short.token_ids) == tiny.greedy(text(40, 1), 20)


@pytest.mark.parametrize(
    ("kind", "budget", "settings"),
    [
        ("plain", "200%", {"speculative_config": NGRAM}),
        ("sliding", "200%", {}),
        ("hybrid", "200%", {"scheduling_policy": "priority"}),
        ("uneven_heads", "25%", {"speculative_config": NGRAM, "KVTIDE_BACKING": "memory"}),
    ],
    ids=["speculating", "sliding", "hybrid", "compressed"],
)
def test_a_soak_of_mixed_lengths_aborts_and_preemptions(kind, budget, settings, tmp_path):
    tiny, dice, tally = Tiny(kind, tmp_path), random.Random(19), collections.Counter()
    ample = budget == "200%"
    histories, live, seen = [text(200, 0), text(500, 1)], {}, {}
    pool_bytes = (1400 if ample else 640) << 10
    with tiny_engine(tiny, budget, pool_bytes, async_scheduling=True, **settings) as llm:
        inner, deadline = llm.llm_engine, time.monotonic() + SOAK_SECONDS
        # A slow machine, too, must send enough requests to fill the pool.
        while (sending := time.monotonic() < deadline or tally["requests"] < 40) or live:
            if sending and len(live) < 10 and dice.random() < 0.5:
                history = dice.choice(histories[:2] + histories[-6:])
                kept = dice.choice([0, len(history), dice.randrange(len(history))])
                tally["requests"] += 1
                added = text(dice.choice([1, 5, 40, 300]), tally["requests"])
                name, tokens = str(tally["requests"]), (history[:kept] + added)[:900]
                live[name] = tokens
                priority = dice.randrange(3) if "scheduling_policy" in settings else 0
                count = dice.choice([1, 8, 60])
                inner.add_request(name, prompts(tokens)[0], greedy(count), priority=priority)
            if live and dice.random() < 0.04:
                del live[name := dice.choice(list(live))]
                inner.abort_request([name])
                tally["aborts"] += 1
            seen |= scheduler(llm).requests
            for output in inner.step():
                if not output.finished:
                    continue
                tokens, answer = live.pop(output.request_id), list(output.outputs[0].token_ids)
                assert output.outputs[0].finish_reason == "length"
                assert not ample or tiny.agrees(tokens, answer)
                histories.append(tokens + answer)
                tally["reused tokens"] += output.num_cached_tokens
        tally["preemptions"] = sum(request.num_preemptions for request in seen.values())
        (stats,) = settle(llm)
        print(dict(tally), stats)
        assert stats["failures"] == 0 < min(*tally.values(), stats["evictions"])
        assert_all_is_free(llm)
