"""Latent, wide, chunked and sharing layers, through Python, the sidecar and a trace."""

import dataclasses

import numpy as np
import pytest

import kvtide
from helpers import TESTDATA

HEADS, RANK, ROTARY, PLAIN = 3, 40, 8, 16
LATENT = kvtide.Layer(HEADS, 1, ROTARY, RANK, scale=(PLAIN + ROTARY) ** -0.5, latent=True)
LAYERS = [
    LATENT,
    kvtide.Layer(2, 1, 512, attention_chunk=50),
    dataclasses.replace(LATENT, shares_layer=0),
]


def step(cache, tokens, seed):
    rows, outputs, random = {}, [], np.random.default_rng(seed)
    for number, layer in enumerate(LAYERS):
        value_dim = layer.value_dim or layer.head_dim
        query = layer.query_heads, layer.head_dim + layer.latent * value_dim
        shapes = query, (1, layer.head_dim), (1, value_dim)
        q, *rows[number] = (random.standard_normal((tokens, *s), np.float32) for s in shapes)
        owner = number if layer.shares_layer is None else layer.shares_layer
        outputs.append(cache.attend(number, q, *rows[owner]).tobytes())
    return outputs


def test_the_absorbed_form_equals_attention_over_expanded_heads():
    random = np.random.default_rng(0)
    latent, rotary = (random.standard_normal((90, dim), np.float32) for dim in (RANK, ROTARY))
    to_keys, to_values = random.standard_normal((2, HEADS, PLAIN, RANK), np.float32) / RANK**0.5
    q = random.standard_normal((90, HEADS, PLAIN + ROTARY), np.float32)
    logits = np.einsum("qhp,hpr,kr->hqk", q[..., :PLAIN], to_keys, latent)
    logits += np.einsum("qhc,kc->hqk", q[..., PLAIN:], rotary)
    weights = np.tril(np.exp(logits * LATENT.scale))
    weights /= weights.sum(2, keepdims=True)
    expected = np.einsum("hqk,hpr,kr->qhp", weights, to_values, latent)

    cache = kvtide.Cache([LATENT], budget="lossless", max_tokens=90, hot_dtype="f32")
    absorbed = np.dstack([np.einsum("qhp,hpr->qhr", q[..., :PLAIN], to_keys), q[..., PLAIN:]])
    inputs = np.float32(absorbed), rotary[:, None], latent[:, None]
    parts = [cache.attend(0, *(x[part] for x in inputs)) for part in (slice(89), slice(89, 90))]
    output = np.einsum("qhr,hpr->qhp", np.concatenate(parts), to_values)
    np.testing.assert_allclose(output, expected, atol=1e-4)
    # The sinks and three windows, each token held once.
    assert cache.stats().hot_bytes == (4 + 96) * (RANK + ROTARY) * 4


def test_the_sidecar_gives_the_librarys_bits_and_parks_them(serve, tmp_path):
    client = serve("--store", tmp_path).connect()
    options = {"budget": "560KiB", "rewind_tokens": 60}
    local, remote = kvtide.Cache(LAYERS, **options), client.create(LAYERS, **options)
    assert step(remote, 900, 0) == step(local, 900, 0)
    assert remote.stats().warm_windows > 0
    remote.park("kinds")
    with pytest.raises(ValueError, match="not the model's"):
        client.resume("kinds", layers=[*LAYERS[:2], LATENT])
    remote = client.resume("kinds", layers=LAYERS).fork()
    for cache in (local, remote):
        cache.truncate(840)
    assert step(remote, 3, 1) == step(local, 3, 1)
    assert remote.stats().lossless_tokens == local.stats().lossless_tokens > 0


def test_the_frozen_trace_of_every_kind_replays(replay):
    def error(budget):
        report = replay(TESTDATA / "trace-v2.safetensors", "--budget", budget)[0]
        return report["policies"]["adaptive"]["output_error"]

    assert error("1MiB") < 1e-6 < error("48KiB")


@pytest.mark.parametrize(("name", "value"), [("latent", "yes"), ("shares_layer", 0.5)])
def test_a_field_of_the_wrong_type_is_named(name, value):
    with pytest.raises(TypeError, match=f"{name} is"):
        kvtide.Cache([dataclasses.replace(LATENT, **{name: value})], budget="1MiB")
