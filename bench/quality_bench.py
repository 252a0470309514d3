"""Questions after compression: kvtide beside ggml's q4_0 and three of kvpress's presses.

It reads and asks as `kvtide eval` does. A press reads the whole passage with the full cache before
it drops anything, and its bookkeeping is not counted.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from kvtide._cli import arguments as shared
from kvtide._cli import passages as reading
from kvtide._cli.display import print_table, progress
from kvtide._eval.answers import ask
from kvtide._eval.passages import Passage
from kvtide._eval.tally import Result, Tally
from kvtide._eval.trial import Schedule, Trial, play
from kvtide._options import AMPLE
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

PRESSES = ("KVzip", "AdaKV", "SnapKV")
ROWS = "20%,10%,5%,backed 10%,backed 5%,q4_0,KVzip 100%,KVzip 10%,AdaKV 10%,SnapKV 10%"


@dataclasses.dataclass(frozen=True)
class PressRunner(Runner):
    """Its caches are lists of the tokens that have followed the passage."""

    connection: Connection

    def logits(self, cache: Any, tokens: Sequence[int], step: int, keep: int) -> torch.Tensor:
        return self.step(cache, tokens, keep)

    def step(self, cache: Any, tokens: Sequence[int], keep: int = 1) -> torch.Tensor:
        cache += tokens
        self.connection.send(("ask", cache, keep))
        return torch.from_numpy(self.connection.recv())


@contextlib.contextmanager
def presses(runner: Runner, arguments: argparse.Namespace) -> Iterator[PressRunner]:
    ours, theirs = multiprocessing.Pipe()
    script = Path(__file__).with_name("presses.py")
    line = [sys.executable, script, str(theirs.fileno()), arguments.model]
    environment = os.environ | {"PYTHONPATH": arguments.kvpress}
    with subprocess.Popen(line, env=environment, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield PressRunner(runner.model, runner.tokenizer, ours)
        ours.send(None)


def press_trial(runner: PressRunner, row: str, passage: Passage, stock: Trial) -> Trial:
    name, budget = row.split()
    share = float(budget.removesuffix("%")) / 100
    runner.connection.send(("read", passage.context, name, 1 - share))
    answers = [ask(runner, [], answer, len(passage.context)) for answer in stock.answers]
    return dataclasses.replace(stock, peak_bytes=round(share * stock.peak_bytes), answers=answers)


def new_cache(runner: Runner, row: str, tokens: int) -> TideCache:
    if not row.endswith("%"):
        bare = {"sink_tokens": 0, "recent_tokens": 0}  # As ggml holds it.
        return TideCache(runner.model, AMPLE, policy="fixed", kv_types=row, **bare)
    *words, budget = row.split()
    backing = {"backing": "memory", "backing_limit": "100%"} if "backed" in words else {}
    return TideCache(
        runner.model, budget, max_tokens=tokens, probe="learnt" not in words, **backing
    )


def cells(result: Result, stock: Result) -> list[str]:
    asked = result.questions
    assert asked is not None
    return [
        result.policy,
        f"{result.peak_bytes / stock.peak_bytes:.1%}",
        f"{result.index_bytes / stock.peak_bytes:.1%}" if result.index_bytes else "",
        f"{asked.kl:.3g}",
        f"{asked.kl_low:.3g} to {asked.kl_high:.3g}",
        f"{asked.kept}/{asked.stock_right}",
        f"{asked.kept_low:.0%} to {asked.kept_high:.0%}",
        "" if result.policy.startswith(PRESSES) else f"{result.kl:.3g}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shared.add_model(parser)
    reading.add_arguments(parser)
    parser.add_argument("--rows", type=shared.comma_list, default=ROWS)
    parser.add_argument("--step", type=shared.at_least(1), default=32)
    parser.add_argument("--kvpress", default="", help="the folder that it is installed in")
    parser.set_defaults(turns=None, scored=256, free_tokens=0)
    arguments = parser.parse_args()
    sources = reading.read_sources(arguments)
    runner = Runner.load(arguments.model, arguments.dtype)
    passages = reading.make(runner, sources, arguments)
    tokens = len(passages[0].context)
    schedule = Schedule(arguments.chunk, arguments.scored, arguments.step, 0)

    def play_with(cache: Any, passage: Passage, stock: Trial | None) -> Trial:
        return play(runner, cache, passage, schedule, stock, lambda _: None)

    tallies = [Tally(row, "") for row in ["stock", *arguments.rows]]
    with progress("asking", len(passages) * len(tallies)) as advance:
        for passage in passages:
            stock = play_with(runner.stock_cache(), passage, None)
            for tally in tallies:
                if tally is tallies[0]:
                    trial = stock
                elif tally.policy.startswith(PRESSES):
                    with presses(runner, arguments) as peer:
                        trial = press_trial(peer, tally.policy, passage, stock)
                else:
                    trial = play_with(new_cache(runner, tally.policy, tokens), passage, stock)
                tally.add(trial, stock)
                advance(1)
    results = [tally.result() for tally in tallies]
    asked = sum(len(passage.asked) for passage in passages)
    print(f"{arguments.model}: {asked} questions on {len(passages)} passages of {tokens} tokens\n")
    header = ["cache", "memory", "index", "KL", "95% interval", "kept", "95% interval", "prose KL"]
    print_table(header, [cells(result, results[0]) for result in results])


if __name__ == "__main__":
    main()
