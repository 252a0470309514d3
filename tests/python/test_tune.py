"""kvtide tune: its search, its way of asking, and the whole command on a tiny model."""

import json
import random

import pytest
import torch

from kvtide._cli import advice as wording
from kvtide._eval.quiz import Item, follow, quotations
from kvtide._eval.search import BACKED_SHARES, SHARES, Row, search
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner


class Curve:
    """A meter whose KL is `scale` / share², and `bias` times that live. An index takes 9%."""

    def __init__(self, plain, backed, bias=1, spread=1.05, buffers=0):
        self.scales, self.bias, self.spread = (plain, backed), bias, spread
        self.buffers = buffers

    def estimate(self, share, backed=False, live=False):
        kl = self.scales[backed] / share**2 * (self.bias if live else 1)
        sizes = share, 9 * backed, 90 * backed, share + 9 * backed, self.buffers * backed
        return Row(share, backed, live, *sizes, kl, kl / self.spread, kl * self.spread, 48, 48)

    def measure(self, share, backed):
        return self.estimate(share, backed, live=True)


def advise(curve, backed_shares=BACKED_SHARES):
    left = []
    advice = search(curve, SHARES, backed_shares, 0.02, lambda _, work: left.append(work))
    assert len(left) == len(advice.rows)
    return advice, left


@pytest.mark.parametrize("share", SHARES)
def test_the_search_finds_the_smallest_budget_with_one_live_pass(share):
    advice, left = advise(Curve(0.015 * share**2, 0), backed_shares=[])
    assert (advice.plain.share, advice.plain.live, advice.backed) == (share, True, None)
    assert [row.live for row in advice.rows[:-1]] in ([False] * 3, [False] * 4)
    assert (left[-1].reads, left[-1].quizzes) == (0, 0)


def test_an_estimate_that_a_live_pass_refutes_is_not_advised():
    advice, _ = advise(Curve(1.5, 0.05, bias=2))
    assert [row.share for row in advice.rows if row.live and not row.backed] == [10, 12, 14]
    assert (advice.plain.share, advice.backed.share) == (14, 4)


@pytest.mark.parametrize("share", BACKED_SHARES)
def test_a_store_is_judged_only_live_and_in_at_most_three_passes(share):
    advice, left = advise(Curve(1e4, 0.009 * share**2))
    assert advice.backed.share == share
    assert [row.live for row in advice.rows if row.backed] in ([True] * 2, [True] * 3)
    assert (left[-1].reads, left[-1].quizzes) == (0, 0)


def test_a_store_must_be_within_half_the_tolerance():
    curve = Curve(1.5, 1.5)
    verdicts = [curve.measure(10, backed).verdict(0.02) for backed in (False, True)]
    assert verdicts == ["within", "unclear"]


def test_a_store_is_not_preferred_when_its_index_takes_more_than_it_saves():
    advice, _ = advise(Curve(1.5, 0.1))
    assert (advice.backed.share, advice.backed.memory_share, advice.best.share) == (4, 13, 10)
    assert "saves no memory" in wording.conclusion(advice, 48, has_store=True)


def test_a_store_is_not_preferred_when_its_buffers_take_more_than_it_saves():
    assert advise(Curve(6, 0.35))[0].best.backed
    assert not advise(Curve(6, 0.35, buffers=7))[0].best.backed


def test_no_budget_is_advised_if_none_is_close_enough():
    advice, _ = advise(Curve(1e4, 1e4))
    assert advice.best is None
    assert wording.conclusion(advice, 48, has_store=True) == (
        "Smallest budget within KL 0.02: none up to 70%; with a backing store, none."
    )


def test_a_small_sample_is_called_so():
    sharp, vague = advise(Curve(1.5, 0.1))[0], advise(Curve(1.5, 0.01, spread=1.3))[0]
    assert wording.doubts(sharp, 48) == ""
    assert "too small to tell" in wording.doubts(sharp, 5)
    assert wording.doubts(vague, 48).endswith("too small to tell whether 10% would do")


@pytest.mark.parametrize("decode", [False, True])
def test_questions_in_a_batch_get_what_each_gets_alone_from_the_stock_cache(folder, decode):
    runner, context = Runner.load(str(folder)), list(range(100, 400))
    items = quotations(runner, context, 2, random.Random(0))
    assert all(item.answer[0] == item.prompt[-1] + 1 for item in items)
    items += [Item([5, 6, 7], [8]), Item([9], [1, 2, 3]), Item([3] * 250, [4, 5])]
    cache = TideCache(runner.model, "1GiB", hot_dtype="f32")
    runner.step(cache, context)
    found = follow(runner, cache, items, lambda _: None, decode=decode)
    assert cache.get_seq_length() == len(context)
    for item, ours in zip(items, found, strict=True):
        tokens = context + item.prompt + item.answer[:-1]
        alone = runner.step(runner.stock_cache(), tokens, len(item.answer))
        torch.testing.assert_close(ours, alone.log_softmax(-1), atol=1e-4, rtol=0)


def test_the_code_to_paste_makes_the_caches_that_were_measured(command, folder, handbook, tmp_path):
    flags = ["--tokens", 900, "--most-questions", 3, "--backing", tmp_path, "--no-probe"]
    status, output, error = command("tune", folder, handbook, *flags, "--tolerance", 9, "--json")
    assert status == 0, error
    report = json.loads(output)
    assert (report["tokens"], report["questions"], report["too_small"]) == (900, 3, True)
    names = {"TideCache": TideCache, "model": Runner.load(str(folder)).model}
    exec(report["code"]["plain"], names)
    assert names["cache"].stats().budget_bytes == report["plain"]["budget_bytes"]


@pytest.mark.parametrize("place", ["memory", "."])
def test_what_a_store_holds_in_memory_is_counted(command, folder, handbook, tmp_path, place):
    backing = place if place == "memory" else tmp_path
    flags = ["--tokens", 900, "--most-questions", 2, "--backing", backing, "--no-probe", "--json"]
    report = json.loads(command("tune", folder, handbook, *flags, "--tolerance", 1e-6)[1])
    row = next(row for row in report["rows"] if row["backed"])
    assert row["backing_bytes"] > 0
    beyond = row["index_bytes"] + row["backing_bytes"] * (place == "memory")
    assert row["memory_bytes"] == row["budget_bytes"] + beyond


def test_own_questions_end_in_one_line_and_a_plot(command, folder, handbook, tmp_path):
    text, questions, plot = tmp_path / "text.txt", tmp_path / "q.jsonl", tmp_path / "plot.svg"
    text.write_text(handbook.read_text()[:4000])
    questions.write_text('{"question": "Who?", "answer": "Ann"}\n{"question": "Why?"}\n')
    flags = ["--questions", questions, "--plot", plot, "--no-backing", "--tolerance", 9]
    status, output, error = command("tune", folder, text, *flags, "--no-probe")
    assert (status, "1 of the 2 questions" in error) == (0, True)
    assert output.splitlines()[-1].startswith("Smallest budget within KL 9: ")
    assert "too small to tell" in output.splitlines()[-1]
    assert "cache = TideCache(model, budget=" in output
    assert "tolerance" in plot.read_text()


@pytest.mark.parametrize("text", ["Hello.", "A few words. " * 10])
def test_a_text_too_short_to_compress_is_called_so(command, folder, tmp_path, text):
    (tmp_path / "short.txt").write_text(text)
    status, _, error = command("tune", folder, tmp_path / "short.txt", "--no-probe")
    assert (status, "give a longer text" in error) == (2, True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tolerance", "5%"], "not a KL"),
        (["--tolerance", "nan"], "not a KL"),
        (["--questions", "q.csv", "--tokens", 99], "leave out --tokens"),
        (["--questions", "missing.csv"], "cannot read missing.csv"),
        (["--backing", "memory", "--no-backing"], "not allowed with"),
        (["--backing", "/missing"], "/missing"),
        (["--profile", "missing.json"], "missing.json"),
        (["--plot", "plot.txt"], "end the name in"),
    ],
)
def test_bad_arguments_are_named_before_a_model_is_loaded(command, handbook, flags, cause):
    status, output, error = command("tune", "no model", handbook, *flags)
    assert (status, output, cause in error) == (2, "", True)
