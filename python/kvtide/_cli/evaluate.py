"""Measure what policies and budgets cost in quality, on your own model and text."""

import argparse
import dataclasses
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtide._cli import arguments as shared
from kvtide._cli import arms
from kvtide._cli import passages as reading
from kvtide._cli.display import format_duration, print_json, progress
from kvtide._cli.results import interim_row, print_conversation, print_results
from kvtide._eval.passages import Passage
from kvtide._extras import require
from kvtide._options import AMPLE, Options
from kvtide._precheck import check_early

if TYPE_CHECKING:
    from kvtide._eval.study import Arm
    from kvtide._eval.tally import Result
    from kvtide._eval.trial import Schedule
    from kvtide.hf._runner import Runner

NAME = "eval"
EXAMPLE = (
    "kvtide eval HuggingFaceTB/SmolLM2-135M-Instruct book.txt --ask all "
    "--policy adaptive,qevict --budget 20%,10% --plot quality.png"
)

_SCORED, _SCORED_IN_TURN, _FREE = 256, 32, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument(
        "--step",
        type=shared.at_least(1),
        default=32,
        help="tokens a pass for the scored ones, and for the questions (default: 32)",
    )
    parser.add_argument(
        "--free-tokens",
        type=shared.at_least(0),
        help=f"greedy tokens to generate, to see where they diverge (default: {_FREE})",
    )
    parser.add_argument(
        "--scored",
        type=shared.at_least(1),
        help=f"last tokens on which KL is taken (default: {_SCORED}; {_SCORED_IN_TURN} of a turn)",
    )
    parser.add_argument(
        "--turns", type=shared.at_least(1), help="take two arms through a conversation of so many"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--plot", type=Path, help="draw quality against bytes, as .png or .svg")
    reading.add_arguments(parser)
    arms.add_arguments(parser)
    shared.add_cache(parser)


def _check(arguments: argparse.Namespace, settings: Sequence[arms.Setting]) -> None:
    if arguments.turns and len(settings) != 2:
        raise ValueError(f"--turns compares two arms, not {len(settings)}; give --arm twice")
    if arguments.turns and arguments.plot:
        raise ValueError("--plot draws no turns; leave out one of the two")
    if arguments.turns and (arguments.passages or 1) > 1:
        raise ValueError("--turns reads one passage; leave out --passages")
    if arguments.turns and arguments.free_tokens:
        raise ValueError("--turns generates no tokens of its own; leave out --free-tokens")
    for _, budget, options in settings:
        check_early(budget or AMPLE, options)
    if arguments.plot:
        require("hf", "matplotlib", "torch", "transformers")
        from kvtide._eval import plot

        plot.check_path(arguments.plot)


def _run_turns(
    runner: "Runner",
    sides: Sequence["Arm"],
    passage: Passage,
    schedule: "Schedule",
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    from kvtide._eval.turns import converse

    if len(passage.context) // arguments.turns < schedule.scored + 1:
        raise ValueError(
            f"{arguments.turns} turns of {schedule.scored} decoded tokens do not fit in "
            f"{len(passage.context)} tokens; lower --turns or --scored"
        )
    with progress("conversing", arguments.turns) as advance:
        conversation = converse(runner, sides, passage, arguments.turns, schedule, advance)
    if not arguments.json:
        print_conversation([arm.policy for arm in sides], conversation)
    return {"arms": [arm.policy for arm in sides], **dataclasses.asdict(conversation)}


def _run_passages(
    runner: "Runner",
    rows: Sequence["Arm"],
    passages: Sequence[Passage],
    schedule: "Schedule",
    arguments: argparse.Namespace,
) -> dict[str, Any]:
    from kvtide._eval.study import compare
    from kvtide._eval.trial import work_of

    tokens = len(passages[0].context)
    total, done, start = (len(rows) + 1) * sum(map(work_of, passages)), 0, time.monotonic()

    def count(amount: int) -> None:
        nonlocal done
        done += amount
        advance(amount)

    def report(number: int, result: "Result") -> None:
        left = format_duration((time.monotonic() - start) * (total - done) / done)
        place = f"after passage {number} of {len(passages)}"
        print(f"{place}, {interim_row(result)} ({left} left)", file=sys.stderr, flush=True)

    with progress("evaluating", total) as advance:
        results = compare(runner, rows, passages, schedule, count, report)
    title = f"{arguments.model}, {len(passages)} passages of {tokens:,} tokens"
    if not arguments.json:
        print(title + "\n")
        print_results(results, schedule.free_tokens)
    if arguments.plot:
        from kvtide._eval import plot

        plot.plot(results[0], results[2:], title, arguments.plot)
    return {"results": [dataclasses.asdict(result) for result in results]}


def run(arguments: argparse.Namespace) -> None:
    sources = reading.read_sources(arguments)
    settings = arms.settings(arguments)
    _check(arguments, settings)
    arguments.scored = arguments.scored or (_SCORED_IN_TURN if arguments.turns else _SCORED)
    if arguments.free_tokens is None:
        arguments.free_tokens = _FREE
    if arguments.turns:
        arguments.passages = 1
    else:
        settings.insert(0, arms.lossless(arguments))

    from kvtide.hf import TideCache  # isort: skip  # First, as it says what to install.
    from kvtide._eval.study import Arm
    from kvtide._eval.trial import Schedule
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    passages = reading.make(runner, sources, arguments)
    sized = Options(max_tokens=len(passages[0].context))
    rows = [
        Arm(
            name,
            budget,
            TideCache(runner.model, budget or AMPLE, probe=arguments.probe, **options | sized),
        )
        for name, budget, options in settings
    ]
    schedule = Schedule(arguments.chunk, arguments.scored, arguments.step, arguments.free_tokens)
    if arguments.turns:
        report = _run_turns(runner, rows, passages[0], schedule, arguments)
    else:
        report = _run_passages(runner, rows, passages, schedule, arguments)
    if arguments.json:
        print_json(
            {
                "model": arguments.model,
                "kernels": rows[0].cache.sequences[0].kernels,
                "tokens": len(passages[0].context),
                "passages": len(passages),
                "seed": arguments.seed,
                **dataclasses.asdict(schedule),
                **report,
            }
        )
