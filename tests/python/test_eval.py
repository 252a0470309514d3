"""The arithmetic of kvtide eval, and a short run of it on a trained model."""

import json
import math
import random

import numpy as np
import pytest
import torch

from helpers import TRAINED_MODEL, forward
from kvtide._eval.passages import cut, plant
from kvtide._eval.tally import Tally, mean_interval
from kvtide._eval.trial import Trial
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner


def test_passages_do_not_overlap_and_share_the_texts():
    texts = [list(range(100)), list(range(1000, 1035)), [7]]
    runs = cut(texts, 5, 33)
    assert [run[0] for run in runs] == [0, 33, 66, 1000]
    assert all(len(run) == 33 for run in runs)


def test_facts_are_planted_before_the_scored_tokens_and_asked_after():
    passage = plant([0] * 1000, 4, 200, lambda text: list(text.encode()), random.Random(1))
    assert passage.context[800:] == [0] * 200
    for answer in passage.answers:
        code = bytes(passage.questions[answer.start : answer.stop])
        assert len(code) == 6
        assert b" is " + code + b"." in bytes(passage.context)


def test_kl_and_agreement_match_a_worked_case():
    reference = Trial(torch.tensor([[0.75, 0.25, 0], [0.6, 0.4, 0]]).log(), [], [], 0)
    ours = Trial(torch.tensor([[0.25, 0.75, 0], [0.6, 0.4, 0]]).log(), [True, False], [4], 10)
    tally = Tally("p", "b")
    tally.add(ours, reference)
    result = tally.result()
    assert result.kl == pytest.approx(0.5 * math.log(3) / 2)
    assert (result.top1_agreement, result.facts_recalled, result.facts_asked) == (0.5, 1, 2)


def test_the_interval_has_the_width_that_theory_gives():
    values = np.random.default_rng(0).normal(5, 1, (20, 320))
    low, high = mean_interval(values)
    assert high - low == pytest.approx(2 * 1.96 / math.sqrt(values.size), rel=0.15)


def test_a_trained_model_matches_stock_with_room_for_everything(handbook):
    runner = Runner.load(TRAINED_MODEL)
    ids = torch.tensor([runner.encode(handbook.read_text())[:200]])
    cache = TideCache(runner.model, "1GiB", hot_dtype="f32")
    ours = torch.cat(
        [
            forward(runner.model, cache, ids[:, :190], 64),
            forward(runner.model, cache, ids[:, 190:], 1),
        ],
        1,
    )
    torch.testing.assert_close(ours, forward(runner.model, None, ids), atol=1e-3, rtol=0)


def test_adaptive_is_far_closer_to_a_trained_model_than_qevict(command, handbook):
    arguments = ["--tokens", 1280, "--passages", 1, "--facts", 6, "--budget", "20%", "--json"]
    status, output, _ = command("eval", TRAINED_MODEL, handbook, "--free-tokens", 2, *arguments)
    stock, lossless, adaptive, qevict = json.loads(output)["results"]
    assert status == 0
    assert lossless["kl"] < 1e-5
    assert adaptive["peak_bytes"] <= 0.2 * stock["peak_bytes"]
    assert adaptive["kl"] < qevict["kl"] / 5
    assert adaptive["facts_recalled"] > qevict["facts_recalled"]
