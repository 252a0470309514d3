"""The fixed formats, against outside oracles and their published errors."""

import warnings

import gguf
import numpy as np
import pytest
import torch

import kvtide
from helpers import forward, tiny_model, tokens
from kvtide._coding import round_trip, token_bytes
from kvtide._core import fit_nvm4_levels
from kvtide.hf import TideCache


def gaussian(dim=128, seed=0):
    return np.random.default_rng(seed).standard_normal((256, 1, dim), np.float32)


def coded(rows, kv_types, **options):
    shape = {"query_heads": 1, "kv_heads": 1, "head_dim": rows.shape[2], "hot_dtype": "f32"}
    options |= {"policy": "fixed", "kv_types": kv_types, "sink_tokens": 0, "recent_tokens": 0}
    cache = kvtide.Cache(1, budget="4MiB", **shape, **options)
    cache.attend(0, rows, rows, rows)
    return cache


def error(cache, rows):
    return ((cache.read(0)[0].values - rows[:, 0]) ** 2).sum() / (rows**2).sum()


@pytest.mark.parametrize("name", ["q8_0", "q5_1", "q4_0"])
def test_ggml_blocks_are_those_of_gguf_byte_for_byte(name):
    rows = gaussian() * np.logspace(-6, 3, 256, dtype=np.float32)[:, None, None]
    rows[0], rows[1], rows[2] = 0, 3, np.arange(128) % 32 / 2 - 8  # With ties to round.
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = gguf.quantize(rows[:, 0], kind)
    cache = coded(rows, name)
    # A snapshot ends with each window's keys and values, and then a checksum.
    assert cache.to_bytes()[:-4].endswith(blocks.reshape(8, -1).repeat(2, axis=0).tobytes())
    np.testing.assert_array_equal(cache.read(0)[0].keys, gguf.dequantize(blocks, kind))


def test_fp8_is_torchs_e4m3_and_saturates():
    rows = gaussian() * np.logspace(-4, 3, 256, dtype=np.float32)[:, None, None]
    rows[0] = np.arange(128) / 16
    expected = torch.from_numpy(rows).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(round_trip(rows, rows, "fp8").keys, expected)


@pytest.mark.parametrize(
    ("name", "bits", "published"),
    [
        ("q8_0", 8.5, 2.9e-5),
        ("q5_1", 6, 0.00143),
        ("q4_0", 4.5, 0.0074),
        ("fp8", 8, 7.0e-4),
        ("turbo3", 3.125, 0.034),
        ("turbo4", 4.125, 0.0093),
        ("nvm4", 4.125, 0.0093),
    ],
)
def test_sizes_and_errors_are_as_published(name, bits, published):
    assert error(coded(gaussian(), name), gaussian()) == pytest.approx(published, rel=0.1)
    assert token_bytes(name, 128, 128) == 256 * bits / 8


def test_wider_values_take_17_bytes_for_14_and_a_half():
    wide, narrow = (coded(gaussian(), name).stats() for name in ("q8_0", " Q8_0 / q5_1"))
    assert wide.warm_bytes * 14.5 == narrow.warm_bytes * 17


def test_each_layer_takes_its_own_types_and_a_short_list_warns():
    model = tiny_model(num_hidden_layers=4, head_dim=32)
    with pytest.warns(UserWarning, match="3 entries for 4 layers"):
        cache = TideCache(model, "1MiB", policy="fixed", kv_types="q8_0/F16, fp8,turbo4/q5_1")
    ours, stock = forward(model, cache, tokens(200), 50), forward(model, None, tokens(200))
    assert 0 < (ours - stock).norm() / stock.norm() < 0.2
    spans = [cache.sequences[0].tiers(layer)[0][1] for layer in range(4)]
    assert [f"{span.key_type}/{span.value_type}" for span in spans] == [
        "q8_0/f16",
        "fp8/fp8",
        "turbo4/q5_1",
        "turbo4/q5_1",
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        TideCache(model, "1MiB", policy="fixed", kv_types="q4_0")


def test_a_head_size_is_judged_by_the_layers_own_format():
    layers = [kvtide.Layer(1, 1, 64), kvtide.Layer(1, 1, 80)]
    kvtide.Cache(layers, budget="1MiB", policy="fixed", kv_types="q4_0,turbo3")
    with pytest.raises(ValueError, match=r"layer 1 has a head size of 80, but q4_0 needs .* 32"):
        kvtide.Cache(layers, budget="1MiB", policy="fixed", kv_types="turbo3,q4_0")
    with pytest.raises(ValueError, match=r"unknown KV type .* q8_0, q5_1, .* nvm4"):
        coded(gaussian(), "q3_k")
    with pytest.raises(ValueError, match="f16 ends at 65504"):
        coded(gaussian() * 1e6, "q5_1")


def test_nvm_noise_is_seeded_and_grows():
    rows = gaussian()

    def noisy(noise):
        return error(coded(rows, "nvm4", nvm_noise=noise), rows)

    clean = error(coded(rows, "turbo4"), rows)
    levels = [noisy(f"storage={level}") for level in ("0", "1%", "3%", "0.05")]
    assert clean == levels[0] < levels[1] < levels[2] < levels[3]
    assert noisy("storage=3%") == levels[2] != noisy(" Storage = 3%, seed=1")
    for kind in ("conductance", "accumulation"):
        assert noisy(f"{kind}=10%") - clean == pytest.approx(0.01, rel=0.2)
    assert noisy("dac_bits=3") > noisy("dac_bits=6") > clean
    loaded = kvtide.Cache.from_bytes(coded(rows[:128], "nvm4", nvm_noise="storage=5%").to_bytes())
    loaded.attend(0, rows[128:], rows[128:], rows[128:])
    assert error(loaded, rows) == levels[3]


@pytest.mark.parametrize("noise", ["storage", "storage=3", "storage=-1%", "dac_bits=1", "heat=1%"])
def test_bad_noise_is_named(noise):
    with pytest.raises(ValueError, match=f'nvm_noise has "{noise}"'):
        coded(gaussian(), "nvm4", nvm_noise=noise)
    with pytest.raises(ValueError, match="no layer uses nvm4"):
        coded(gaussian(), "turbo4", nvm_noise="storage=1%")


def test_fitted_levels_follow_the_values():
    levels = fit_nvm4_levels(gaussian().flatten().tolist(), 128)
    assert levels[8:] == pytest.approx(
        [0.128, 0.388, 0.657, 0.942, 1.256, 1.618, 2.069, 2.733], abs=0.12
    )
    # Every channel of a rotated spike is +1 or -1.
    assert {-1, 1} <= set(np.round(fit_nvm4_levels(np.eye(64).flatten().tolist(), 64), 5))
