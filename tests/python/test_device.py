"""Caches on a GPU. The tests that need one are skipped without it."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import kvtide
from helpers import forward, generate, tiny_model, tokens
from kvtide._arrays import output_for
from kvtide._streams import ArraysInUse, in_turn_with_torch, ready_on
from kvtide.hf import TideCache

SHAPE = {"layers": 1, "query_heads": 4, "kv_heads": 2, "head_dim": 64, "budget": "1MiB"}


def why_no_gpu():
    try:
        kvtide.Cache(**SHAPE, device="cuda")
    except kvtide.DeviceError as error:
        return str(error)
    return None if torch.cuda.is_available() else "this torch has no usable CUDA"


needs_gpu = pytest.mark.skipif(why_no_gpu() is not None, reason=why_no_gpu() or "")


def rows(count, device="cpu", dtype=torch.float32):
    torch.manual_seed(count)
    return [torch.randn(count, heads, 64).to(device, dtype) for heads in (4, 2, 2)]


def test_a_missing_gpu_is_a_clear_error_and_never_a_fallback():
    with pytest.raises(kvtide.DeviceError, match=r'device is "cuda:99", but .*; use the device'):
        kvtide.Cache(**SHAPE, device=torch.device("cuda:99"))
    with pytest.raises(ValueError, match="must be cpu, cuda or cuda:N"):
        kvtide.Cache(**SHAPE, device="gpu")
    assert kvtide.Cache(**SHAPE).device == "cpu"


def test_the_commands_name_a_missing_gpu(command, replay, handbook, real_trace):
    for arguments in (["generate", "model", "-p", "Hello"], ["eval", "model", handbook]):
        status, _, errors = command(*arguments, "--device", "cuda:99")
        assert (status, errors.count("\n")) == (2, 1)
        assert 'device is "cuda:99", but' in errors
    (report,) = replay(real_trace, "--device", "cuda:99")
    assert (report["verdict"]["outcome"], report["latency"]) == ("delegate", {})
    assert report["policies"]["adaptive"]["output_error"] > 0


def test_attend_fills_the_array_that_it_is_given():
    out = np.zeros((5, 4, 64), np.float32)
    assert kvtide.Cache(**SHAPE).attend(0, *rows(5), out=out) is out
    np.testing.assert_array_equal(out, kvtide.Cache(**SHAPE).attend(0, *rows(5)))


def test_other_libraries_are_told_the_stream():
    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            return stream

    assert [ready_on(stream, OnGpu()) for stream in (0, 1234)] == [1, 1234]
    with pytest.raises(TypeError, match="pass out="):
        output_for(OnGpu(), 64, "cuda:0")


def test_other_libraries_arrays_live_until_their_work_is_done():
    done = set()
    pool = SimpleNamespace(mark=lambda: 7, reached=done.__contains__)
    in_use, arrays = ArraysInUse(), [np.zeros(1), torch.zeros(1)]
    other, tensor = map(weakref.ref, arrays)
    in_use.hold(pool, arrays)
    del arrays
    in_use.hold(pool, [])
    assert other() is not None
    assert tensor() is None
    done.add(7)
    in_use.hold(pool, [])
    assert other() is None


@pytest.mark.parametrize(
    ("stream", "order"), [(16, ["work"]), (32, ["32 follows 16", "work", "16 follows 32"])]
)
def test_an_explicit_stream_takes_turns_with_torchs(monkeypatch, stream, order):
    said = []

    def stream_at(handle):
        def wait_stream(other):
            said.append(f"{handle} follows {other.cuda_stream}")

        return SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream)

    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream_at(16))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, _: stream_at(handle))
    tensor = SimpleNamespace(requires_grad=False, is_cuda=True, device="cuda:0")
    with in_turn_with_torch(stream, [tensor]):
        said.append("work")
    assert said == order


@torch.no_grad()
def test_a_single_token_of_padding_that_is_found_late_is_taken_back(monkeypatch):
    model, ids = tiny_model(), tokens(14, rows=2)
    mask = torch.ones_like(ids)
    mask[1, [10, 11, 13]] = 0

    def play():
        cache, outputs = TideCache(model, "1GiB"), []
        for start, end in [(0, 9), *((column, column + 1) for column in range(9, 14))]:
            step = model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache)
            outputs.append(step.logits)
        lengths = [sequence.stats().tokens_seen for sequence in cache.fork().sequences]
        return torch.cat(outputs, dim=1)[mask.bool()], lengths

    expected, _ = play()
    waits = []
    event = SimpleNamespace(synchronize=lambda: waits.append(1))
    monkeypatch.setattr("kvtide.hf._hooks.would_wait", lambda _: True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: SimpleNamespace(record_event=lambda: event)
    )
    actual, lengths = play()
    torch.testing.assert_close(actual, expected)
    assert (lengths, len(waits)) == ([14, 11], 5)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_gpu_agrees_with_the_cpu_on_any_stream(dtype):
    ours, theirs = (kvtide.Cache(**SHAPE, policy="fixed", device=d) for d in ("cuda", "cpu"))
    for count in [300] + [1] * 40:
        with torch.cuda.stream(torch.cuda.Stream()):
            output = ours.attend(0, *rows(count, "cuda", dtype)).cpu().float()
        expected = theirs.attend(0, *rows(count, "cpu", dtype)).float()
        assert (output - expected).norm() < 0.02 * expected.norm()


@needs_gpu
def test_arrays_must_be_on_the_caches_device():
    for cache, arrays in (("cuda", "cpu"), ("cpu", "cuda")):
        with pytest.raises(ValueError, match=f"is on device {arrays}.*the cache is on {cache}"):
            kvtide.Cache(**SHAPE, device=cache).attend(0, *rows(1, arrays))


@needs_gpu
def test_tidecache_follows_the_model():
    model, ids = tiny_model(head_dim=64).cuda(), tokens(400).cuda()
    cache = TideCache(model, "1GiB", hot_dtype="f32")
    assert cache.sequences[0].device == "cuda:0"
    expected = forward(model, None, ids)
    torch.testing.assert_close(forward(model, cache, ids, 37), expected, atol=1e-3, rtol=0)
    tight = TideCache(model, "160KiB")
    generate(model, tight, ids, 50, num_beams=2)
    assert tight.stats().warm_windows > 0
