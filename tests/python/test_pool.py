"""kvtide.Pool, and what its caches share."""

import numpy as np
import pytest

import kvtide
from helpers import contents

SHAPE = {"layers": 1, "query_heads": 2, "kv_heads": 2, "head_dim": 32}


def qkv(tokens, seed=0):
    return list(np.random.default_rng(seed).standard_normal((3, tokens, 2, 32), np.float32))


def test_a_ragged_batch_equals_its_solo_runs():
    pool = kvtide.Pool(threads=2)
    caches = [kvtide.Cache(**SHAPE, budget="64KiB", pool=pool) for _ in range(3)]
    inputs = [qkv(tokens, tokens) for tokens in (1, 500, 0)]
    out = np.empty_like(inputs[0][0])
    requests = [(cache, *arrays) for cache, arrays in zip(caches, inputs, strict=True)]
    outputs = pool.attend(0, [(*requests[0], out), *requests[1:]])
    assert outputs[0] is out
    for cache, arrays, output in zip(caches, inputs, outputs, strict=True):
        solo = kvtide.Cache(**SHAPE, budget="64KiB")
        np.testing.assert_array_equal(solo.attend(0, *arrays), output)
        assert contents(solo, 1) == contents(cache, 1)
    assert pool.attend(0, []) == []


def test_a_request_fails_alone():
    pool = kvtide.Pool()
    good, bad = (kvtide.Cache(**SHAPE, budget="1MiB", pool=pool) for _ in range(2))
    q, k, v = qkv(3)
    requests = [(bad, q, k * np.nan, v), (good, q, k, v)]
    error, output = pool.attend(0, requests, return_exceptions=True)
    assert (type(error), output.shape) == (ValueError, q.shape)
    with pytest.raises(ValueError, match="NaN"):
        pool.attend(0, requests)
    assert (bad.stats().tokens_seen, good.stats().tokens_seen) == (0, 6)


def test_forks_and_loaded_caches_live_in_a_pool_that_counts_shared_pages_once():
    cache = kvtide.Cache(**SHAPE, budget="1GiB", hot_dtype="f32")
    for seed in range(8):
        cache.attend(0, *qkv(1000, seed))
    alone = cache.pool.held_bytes
    forks = [cache.fork() for _ in range(10)]
    assert forks[0].pool is cache.pool
    assert cache.pool.held_bytes <= alone + (1 << 20)
    loaded = kvtide.Cache.from_bytes(cache.to_bytes(), pool=cache.pool)
    assert loaded.pool.held_bytes >= 2 * alone


def test_a_limit_is_kept_and_a_lower_budget_makes_room():
    pool = kvtide.Pool(max_bytes="3MiB")
    first, second = (kvtide.Cache(**SHAPE, budget="1GiB", hot_dtype="f32", pool=pool) for _ in "ab")
    first.attend(0, *qkv(5000))
    with pytest.raises(kvtide.BudgetError, match="raise max_bytes"):
        second.attend(0, *qkv(10))
    first.set_budget(1 << 20)
    second.attend(0, *qkv(10))
    assert pool.held_bytes == 2 << 20


def test_the_output_may_be_an_input():
    q, k, v = qkv(200)
    apart, together = (kvtide.Cache(**SHAPE, budget="1MiB") for _ in range(2))
    expected = apart.attend(0, q, k, v)
    np.testing.assert_array_equal(together.attend(0, q, k, v, out=v), expected)
    assert contents(together, 1) == contents(apart, 1)


def test_mistakes_are_named():
    pool = kvtide.Pool()
    stranger = kvtide.Cache(**SHAPE, budget="1MiB")
    for call, kind, message in [
        (lambda: kvtide.Pool(budget=1), TypeError, "unknown option 'budget'"),
        (lambda: kvtide.Pool(max_bytes=5), ValueError, "max_bytes is 5"),
        (lambda: kvtide.Cache(**SHAPE, budget=1, pool=pool, threads=1), TypeError, "the pool's"),
        (lambda: kvtide.Cache(**SHAPE, budget=1, pool="cpu"), TypeError, "must be a kvtide.Pool"),
        (lambda: pool.attend(0, [qkv(1)]), TypeError, "a request must be"),
        (lambda: pool.attend(0, [(stranger, *qkv(1))]), ValueError, "not in this pool"),
        (lambda: stranger.set_budget(0.1), ValueError, 'write "10%"'),
        (lambda: stranger.set_budget(None), TypeError, "budget is None"),
    ]:
        with pytest.raises(kind, match=message):
            call()
