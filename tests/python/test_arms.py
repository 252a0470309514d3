import json

import numpy as np
import pytest

from kvtide._cli.arms import _parse_arm
from kvtide._eval.turns import lower


@pytest.fixture
def evaluate(command, folder, handbook):
    return lambda *flags: command("eval", folder, handbook, "--tokens", 600, "--facts", 2, *flags)


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("q8_0/q5_1, fp8", {"policy": "fixed", "kv_types": "q8_0/q5_1, fp8"}),
        ("QEvict:20%", {"policy": "qevict", "budget": "20%"}),
        ("64 MiB", {"policy": "adaptive", "budget": "64 MiB"}),
        (
            "kv-types=fp8,tide4,recent_tokens=8",
            {"policy": "fixed", "kv_types": "fp8,tide4", "recent_tokens": 8},
        ),
        ("adaptive profile=a b.json", {"policy": "adaptive", "profile": "a b.json"}),
    ],
)
def test_an_arm_is_read(text, given):
    assert _parse_arm(text) == given


def test_a_difference_inside_the_noise_is_a_tie():
    noise = np.random.default_rng(1).standard_normal((64, 2))
    assert [lower(noise + shift, 0) for shift in ([0, 0], [0, 2], [2, 0])] == ["tie", "a", "b"]
    assert lower(np.full((64, 2), [1, 1.01]), 0.03) == "tie"


def test_two_arms_go_through_a_growing_conversation(evaluate):
    report = json.loads(evaluate("--arm", "tide2", "--arm", "fp8", "--turns", 3, "--json")[1])
    assert [turn["tokens"] for turn in report["turns"]] == [200, 400, 600]
    first, _, last = (turn["used_bytes"] for turn in report["turns"])
    assert first[0] < last[0] < last[1]
    assert report["overall"]["better"] == "b"
    assert min(report["overall"]["decode_ms"]) > 0
    table = evaluate("--arm", "fp8", "--arm", "fp8", "--turns", 2)[1]
    assert next(line for line in table.splitlines() if line.startswith("all")).split()[8] == "tie"


def test_noise_is_swept(evaluate):
    flags = ["--storage-noise", "0,20%", "--crossbar-noise", "--passages", 1, "--json"]
    _, _, clean, noisy, *crossbar = json.loads(evaluate(*flags)[1])["results"]
    assert noisy["policy"] == "nvm4 storage=20%"
    assert noisy["kl"] > 3 * clean["kl"] > 0
    assert len({row["kl"] for row in (clean, *crossbar)}) == 4


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--arm", "fp8", "--arm", "fp8", "--turns", 2, "--free-tokens", 4], "--free-tokens"),
        (["--arm", "fp8", "--turns", 3], "two arms, not 1"),
        (["--arm", "colour=red"], "its options are"),
        (["--arm", "q9"], "unknown KV type"),
        (["--arm", "fp8", "--arm", "fp8", "--turns", 100], "lower --turns"),
        (["--storage-noise", "lots"], "nvm_noise"),
    ],
)
def test_bad_arms_are_named(evaluate, flags, cause):
    status, _, errors = evaluate(*flags)
    assert (status, cause in errors) == (2, True), errors
