"""kvtide.Cache, with NumPy and torch arrays."""

import copy
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import kvtide
from helpers import contents

SHAPE = {"layers": 2, "query_heads": 4, "kv_heads": 2, "head_dim": 32}


def qkv(tokens, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((tokens, heads, 32), np.float32) for heads in (4, 2, 2)]


def filled(**options):
    cache = kvtide.Cache(**SHAPE, budget="100%", max_tokens=128, **options)
    for layer in range(2):
        cache.attend(layer, *qkv(600, layer))
    return cache


def dense(q, k, v):
    q, k, v = (torch.as_tensor(x).float().transpose(0, 1) for x in (q, k, v))
    attention = torch.nn.functional.scaled_dot_product_attention
    return attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("kernels", [None, "reference"])
def test_attends_causally_across_calls(kernels):
    cache = kvtide.Cache(**SHAPE, budget="1MiB", hot_dtype="f32", kernels=kernels)
    q, k, v = qkv(70)
    parts = [cache.attend(0, q[s], k[s], v[s]) for s in np.split(np.arange(70), [50, 51])]
    np.testing.assert_allclose(np.concatenate(parts), dense(q, k, v), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_takes_strided_torch_tensors_and_answers_in_kind(dtype):
    q, k, v = (
        torch.tensor(x).to(dtype).transpose(0, 1).contiguous().transpose(0, 1) for x in qkv(40)
    )
    output = kvtide.Cache(**SHAPE, budget="1MiB").attend(0, q.requires_grad_(), k, v)
    assert output.dtype == dtype
    torch.testing.assert_close(output, dense(q, k, v).to(dtype))


def test_takes_any_numpy_layout():
    q, k, v = qkv(20)
    q.flags.writeable = False
    reversed_twice = k[::-1].copy()[::-1]
    output = kvtide.Cache(**SHAPE, budget="1MiB").attend(0, q, reversed_twice, np.asfortranarray(v))
    np.testing.assert_allclose(output, dense(q.copy(), k, v), atol=1e-5)


def test_decoding_equals_dense_attention_over_the_kept_rows():
    cache = filled()
    kept = cache.read(0)
    q, k, v = qkv(1, seed=9)
    output = cache.attend(0, q, k, v)
    for head, rows in enumerate(kept):
        keys, values = np.vstack([rows.keys, k[:, head]]), np.vstack([rows.values, v[:, head]])
        weights = np.exp(q[0, 2 * head] @ keys.T / np.sqrt(32))
        np.testing.assert_allclose(output[0, 2 * head], weights @ values / weights.sum(), atol=0.01)


def test_stats_and_tiers_tell_the_same_story():
    cache = filled()
    stats = cache.stats()
    assert stats.tokens_seen == stats["tokens_seen"] == 600
    assert stats.hot_bytes + stats.warm_bytes + stats.overhead_bytes == stats.used_bytes
    assert json.loads(json.dumps(dict(stats)))["budget_bytes"] == 128 * 512
    spans = [span for layer in range(2) for head in cache.tiers(layer) for span in head]
    assert sum(span.tier == "warm" for span in spans) == stats.warm_windows > 0
    assert sum(s.end - s.start for s in spans if s.tier == "cold") == 32 * stats.cold_windows > 0


def test_layers_may_differ_in_shape():
    layers = [kvtide.Layer(2, 1, 192, value_dim=128), kvtide.Layer(3, 3, 20)]
    cache = kvtide.Cache(layers, budget="512KiB")
    for index, layer in enumerate(layers):
        value_dim = layer.value_dim or layer.head_dim
        q = np.ones((900, layer.query_heads, layer.head_dim), np.float16)
        v = np.full((900, layer.kv_heads, value_dim), 2, np.float16)
        output = cache.attend(index, q, q[:, : layer.kv_heads], v)
        np.testing.assert_array_equal(output, np.full((900, layer.query_heads, value_dim), 2))
    assert cache.stats().warm_windows > 0


def test_copies_are_forks():
    cache = filled()
    before = contents(cache)
    for twin in (cache.fork(), copy.copy(cache), copy.deepcopy(cache)):
        assert contents(twin) == before
        twin.truncate(590)
        twin.reset()
    assert contents(cache) == before


@pytest.mark.parametrize(
    ("budget", "size"),
    [
        ("64MiB", 64 << 20),
        ("64 mb", 64_000_000),
        ("1.5G", 3 << 29),
        (" 12.5 %", 64_000),
        (10**6,) * 2,
    ],
)
def test_budgets_read_as_typed(budget, size):
    assert kvtide.Cache(**SHAPE, budget=budget, max_tokens=1000).stats().budget_bytes == size


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"polcy": "recent"}, TypeError, "unknown option 'polcy'.*policy"),
        ({"policy": "lru"}, ValueError, "adaptive, qevict"),
        ({"hot_dtype": "int8"}, ValueError, "f16, bf16 or f32"),
        ({"budget": "1KiB"}, ValueError, r"minimum of \d+ bytes"),
        ({"budget": "10%"}, ValueError, "set max_tokens"),
        ({"budget": 0.1}, ValueError, 'write "10%"'),
        ({"budget": "lots"}, ValueError, "like 64MiB"),
        ({"head_dim": 32.5}, TypeError, "head_dim is 32.5, but must be a whole number"),
        ({"recent_tokens": 2**40}, TypeError, "recent_tokens"),
        ({"kv_heads": None}, TypeError, "also give kv_heads"),
        ({"layers": 10**9}, ValueError, "from 1 to 1024"),
        ({"layers": [kvtide.Layer(1, 1, 8)]}, TypeError, "in each kvtide.Layer"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        kvtide.Cache(**SHAPE | {"budget": "1MiB"} | options)


@pytest.mark.parametrize(
    ("which", "change", "error", "message"),
    [
        (0, lambda q: q.astype(np.float64), TypeError, "queries has dtype float64; convert"),
        (1, lambda k: k.astype(np.int32), TypeError, "keys has dtype int32"),
        (0, lambda q: q.tolist(), TypeError, "queries is a list"),
        (2, lambda v: None, TypeError, "values is a NoneType"),
        (0, lambda q: q[0], ValueError, "three axes"),
        (1, lambda k: k[:2], ValueError, r"keys has shape \[2, 2, 32\]"),
        (2, lambda v: v * np.nan, ValueError, "values of layer 0 hold NaN"),
        (1, lambda k: k + np.inf, ValueError, "infinity"),
    ],
)
def test_bad_arrays_are_named_and_change_nothing(which, change, error, message):
    cache = filled()
    before = contents(cache)
    arrays = qkv(3)
    arrays[which] = change(arrays[which])
    with pytest.raises(error, match=message):
        cache.attend(0, *arrays)
    assert contents(cache) == before


def test_what_cannot_fit_raises_budget_error():
    with pytest.raises(kvtide.BudgetError, match="never deletes"):
        filled(policy="fixed", kv_types=["tide8", "tide4/tide2"])
    with pytest.raises(kvtide.BudgetError, match="pin fewer"):
        filled().pin(600, 5000)


FRESH_PROCESS = """
import json, re, sys
import numpy as np, kvtide

def memory(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

rows = np.random.default_rng(0).standard_normal((3, 512, 8, 128), np.float32)
kvtide.Cache(1, query_heads=8, kv_heads=8, head_dim=128, budget="1MiB").attend(0, *rows)
before = memory("VmRSS")
cache = kvtide.Cache(128, query_heads=8, kv_heads=8, head_dim=128, budget="64MiB", threads=2)
for layer in [*range(128), *range(128)]:
    cache.attend(layer, *rows)
grown = {"grown": memory("VmHWM") - before, "output": rows[0].nbytes}
print(json.dumps({**cache.stats(), **grown, "torch": "torch" in sys.modules}))
"""


def test_resident_memory_is_the_budget_plus_the_declared_scratch():
    run = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, check=True)
    seen = json.loads(run.stdout)
    assert not seen["torch"]
    assert seen["tokens_seen"] * 128 * 8 * 128 * 4 == 512 << 20
    assert seen["peak_bytes"] <= 64 << 20
    assert seen["scratch_bytes"] < 8 << 20
    assert seen["grown"] <= (64 << 20) + seen["scratch_bytes"] + seen["output"]
    assert seen["grown"] == pytest.approx(seen["peak_bytes"] + seen["scratch_bytes"], rel=0.05)


@pytest.mark.parametrize("place", ["q", "out"])
def test_ctrl_c_is_not_lost_while_a_tensor_is_handed_over(place):
    class Interrupted(torch.Tensor):
        def __dlpack__(self, **options):
            raise KeyboardInterrupt

    cache = kvtide.Cache(layers=1, query_heads=2, kv_heads=2, head_dim=32, budget="1MiB")
    arrays = {name: torch.zeros(1, 2, 32) for name in ("q", "k", "v", "out")}
    arrays[place] = arrays[place].as_subclass(Interrupted)
    with pytest.raises(KeyboardInterrupt):
        cache.attend(0, **arrays)
    assert cache.stats().tokens_seen == 0
