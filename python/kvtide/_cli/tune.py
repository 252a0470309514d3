"""Find the smallest budget that keeps the stock cache's answers about your text."""

import argparse
import dataclasses
import functools
import math
import random
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtide._cli import advice as wording
from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, progress_bar
from kvtide._cli.passages import read_own_questions
from kvtide._eval.passages import cut
from kvtide._eval.questions import Question
from kvtide._eval.search import Advice, Row, Work, search
from kvtide._extras import require
from kvtide._options import AMPLE, Options
from kvtide._precheck import check_early
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide._eval.meter import Setup
    from kvtide._eval.quiz import Item
    from kvtide.hf._runner import Runner

NAME = "tune"
EXAMPLE = "kvtide tune HuggingFaceTB/SmolLM2-360M-Instruct report.txt --questions questions.csv"

_TOKENS, _QUESTIONS, _TOLERANCE = 4096, 48, 0.02
_ROOM_TO_ASK = 64  # By default a passage leaves the model this many positions for a quotation.
_BACKING = "/var/tmp"  # Unlike /tmp, it is seldom held in memory.
_BACKING_LIMIT = "200%"  # The default, 16 times the budget, would drop pages under a small one.


def _tolerance(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= 10:
        raise argparse.ArgumentTypeError(f"{text!r} is not a KL from 1e-6 to 10, such as 0.02")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    add = parser.add_argument
    add("text", type=Path, help="a text file like those that the model will read")
    add(
        "--questions",
        type=Path,
        help="your own, about the whole text, as CSV or JSON Lines with question and answer "
        "(default: the model is asked to go on with quotations from the text)",
    )
    add(
        "--tolerance",
        type=_tolerance,
        default=_TOLERANCE,
        help=f"the most KL from the stock cache, for a token of an answer (default: {_TOLERANCE})",
    )
    add(
        "--tokens",
        type=shared.at_least(2),
        help=f"to read (default: {_TOKENS}, or what the model and text allow)",
    )
    add(
        "--most-questions",
        type=shared.at_least(1),
        default=_QUESTIONS,
        help=f"to ask, drawn at random (default: {_QUESTIONS})",
    )
    add("--seed", type=shared.at_least(0), default=0, help="for the questions (default: 0)")
    store = parser.add_mutually_exclusive_group()
    store.add_argument("--backing", help=f"the store's folder, or memory (default: {_BACKING})")
    store.add_argument("--no-backing", action="store_true", help="try no backing store")
    add("--profile", help="a file from kvtide probe or calibrate")
    add("--no-probe", dest="probe", action="store_false", help="do not probe the model's heads")
    add("--device", type=str.lower, default="cpu", help="cpu (the default), cuda or cuda:N")
    add("--plot", type=Path, help="also draw KL against memory, as .png, .svg or .pdf")
    add("--json", action="store_true", help="print the result as JSON")


def _store(arguments: argparse.Namespace) -> Options:
    if arguments.no_backing:
        return Options()
    return Options(backing=arguments.backing or _BACKING, backing_limit=_BACKING_LIMIT)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.questions and arguments.tokens:
        raise ValueError("your questions are about the whole text; leave out --tokens")
    options = Options(device=arguments.device, profile=arguments.profile, max_tokens=_TOKENS)
    check_early(AMPLE, options | _store(arguments))
    if arguments.plot:
        require("hf", "matplotlib", "torch", "transformers")
        from kvtide._eval import plot

        plot.check_path(arguments.plot)


def _quoted(
    runner: "Runner", text: list[int], arguments: argparse.Namespace
) -> tuple[list[int], list["Item"]]:
    """A passage from the middle of the text, and quotations from it."""
    from kvtide._eval.quiz import quotations

    start = runner.chat_frame()[0]
    whole, room = len(start) + len(text), (runner.context_tokens or sys.maxsize) - _ROOM_TO_ASK
    tokens = arguments.tokens or min(_TOKENS, whole, room)
    if tokens > whole:
        raise ValueError(f"--tokens is {tokens}, but the text has only {whole}; lower it")
    (body,) = cut([text], 1, max(1, tokens - len(start)))
    items = quotations(runner, body, arguments.most_questions, random.Random(arguments.seed))
    if not items:
        raise ValueError(f"{tokens} tokens are too few; give a longer text, or raise --tokens")
    runner.check_length(tokens + max(map(len, items)), "lower --tokens")
    return start + body, items


def _asked(
    runner: "Runner", text: list[int], questions: list[Question], arguments: argparse.Namespace
) -> tuple[list[int], list[Question]]:
    """The whole text, and some of the user's questions in a random order."""
    from kvtide._eval.answers import positions_for

    context = runner.chat_frame()[0] + text
    count = min(len(questions), arguments.most_questions)
    drawn = random.Random(arguments.seed).sample(questions, count)
    longest = max(positions_for(runner, question) for question in drawn)
    runner.check_length(len(context) + longest, "shorten the text or its longest question")
    return context, drawn


def _snippets(advice: Advice, setup: "Setup") -> dict[str, str]:
    """The calls that make the caches which were measured live."""
    keywords: dict[str, Any] = {**setup.options, "probe": None if setup.probe else False}
    return {
        side: wording.code(row, keywords | dict(setup.store if row.backed else {}))
        for side, row in (("plain", advice.plain), ("backed", advice.backed))
        if row
    }


def _print_ending(advice: Advice, snippets: dict[str, str], conclusion: str) -> None:
    print(f"\n{wording.chart(advice)}\n")
    if advice.best:
        print(f"{wording.working_space(advice)}\n\nfrom kvtide.hf import TideCache\n")
        print(snippets.pop("backed" if advice.best.backed else "plain"))
        for other in snippets.values():
            print(f"# Or, in more memory: {other}")
        print()
    print(conclusion)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    text = read_text(arguments.text).strip()
    own = read_own_questions(arguments.questions) if arguments.questions else []

    import kvtide.hf  # noqa: F401  # isort: skip  # First, as it says what to install.
    from kvtide._eval.meter import BudgetMeter, Setup
    from kvtide.hf._onednn import use_onednn
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    use_onednn(runner.model)
    tokens = runner.encode(text)
    context, questions = (
        _asked(runner, tokens, own, arguments) if own else _quoted(runner, tokens, arguments)
    )
    options = Options(max_tokens=len(context), profile=arguments.profile)
    setup = Setup(options, _store(arguments), arguments.probe, arguments.chunk)
    meter = BudgetMeter(runner, context, setup, arguments.tolerance, progress_bar)
    say = functools.partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    kind = f"of your {len(own)} questions" if own else "quotations"
    title = f"{arguments.model}, {len(context):,} tokens, {len(questions)} {kind}"
    say(title)
    with progress_bar("probing the model, the first time only", 1):
        shares = meter.shares(backed=False), meter.shares(backed=True) if setup.store else []
    say(f"KL is the distance from the stock cache's answers; at most {arguments.tolerance:g} will")
    say("do. Budget and memory are shares of the stock cache at 16 bits.\n\n" + wording.HEADER)

    def report(row: Row, left: Work) -> None:
        say(wording.table_row(row, arguments.tolerance, meter.seconds_for(left)))

    meter.prepare(questions)
    advice = search(meter, *shares, arguments.tolerance, report)
    snippets = _snippets(advice, setup)
    conclusion = wording.conclusion(advice, len(questions), bool(setup.store))
    if arguments.json:
        facts = {"model": arguments.model, "tokens": len(context), "questions": len(questions)}
        ending = {"too_small": bool(wording.doubts(advice, len(questions))), "code": snippets}
        print_json(facts | dataclasses.asdict(advice) | ending | {"conclusion": conclusion})
    else:
        _print_ending(advice, snippets, conclusion)
    if arguments.plot:
        from kvtide._eval import plot

        plot.plot_search(advice, title, arguments.plot)
