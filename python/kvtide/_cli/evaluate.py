"""Measure what policies and budgets cost in quality, on your own model and text."""

import argparse
import dataclasses
import random
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table, progress
from kvtide._core import format_bytes
from kvtide._eval.passages import NAMES, Passage, cut, plant
from kvtide._extras import require
from kvtide._options import Options
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide._eval.tally import Result
    from kvtide.hf._runner import Runner

NAME = "eval"
EXAMPLE = (
    "kvtide eval HuggingFaceTB/SmolLM2-135M-Instruct book.txt --policy adaptive,qevict "
    "--budget 20%,10% --plot quality.png"
)

_DEFAULT_TOKENS = 4096
_TAKE_BACKING = frozenset(["adaptive", "fixed"])
_UNBACKED = Options(backing=None, backing_limit=None)
_QUESTION_TOKENS = 24  # Enough for one question, with any tokenizer tried.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("texts", metavar="text", type=Path, nargs="+", help="text files")
    for flag, help_text in (
        ("--policy", "policies, with commas (default: adaptive,qevict)"),
        ("--budget", "sizes, or shares of the 16-bit cache of a passage (default: 20%%,10%%)"),
    ):
        parser.add_argument(flag, type=shared.comma_list, action="extend", help=help_text)
    parser.add_argument(
        "--tokens",
        type=shared.at_least(2),
        help=f"in a passage (default: {_DEFAULT_TOKENS}, or what the model and texts allow)",
    )
    for flag, least, default, help_text in (
        ("--passages", 1, 2, "passages to cut from the texts"),
        ("--facts", 0, 8, "facts to plant in each passage"),
        ("--scored", 1, 256, "tokens at the end of a passage on which KL is taken"),
        ("--step", 1, 32, "tokens a pass for those, and for the questions"),
        ("--free-tokens", 0, 16, "greedy tokens to generate, to see where they diverge"),
        ("--seed", 0, 0, "for the facts"),
    ):
        parser.add_argument(
            flag,
            type=shared.at_least(least),
            default=default,
            help=f"{help_text} (default: {default})",
        )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--plot", type=Path, help="draw quality against bytes, as .png or .svg")
    shared.add_cache(parser)


def _variants(arguments: argparse.Namespace, policy: str) -> dict[str, Options]:
    """By name. An option goes only to the policies that take it, if any of them is listed."""
    options = shared.cache_options(arguments, policy)
    if policy != "fixed" and "fixed" in arguments.policy:
        options["kv_types"] = None
    if arguments.backing is None or not _TAKE_BACKING.intersection(arguments.policy):
        return {policy: options}
    backed = {f"{policy}+backing": options} if policy in _TAKE_BACKING else {}
    return {policy: options | _UNBACKED} | backed


def _passages(
    runner: "Runner", texts: Sequence[str], arguments: argparse.Namespace
) -> list[Passage]:
    start = runner.start_tokens()
    encoded = [runner.encode(text) for text in texts]
    longest = len(start) + max(map(len, encoded))
    after = max(arguments.facts * _QUESTION_TOKENS, arguments.free_tokens)
    room = (runner.context_tokens or sys.maxsize) - after
    tokens = arguments.tokens or min(_DEFAULT_TOKENS, longest, room)
    runner.check_length(tokens + after, "lower --tokens or --facts")
    if tokens > longest:
        raise ValueError(
            f"a passage is {tokens} tokens, but the longest text has {longest}; "
            "give a longer text or lower --tokens"
        )
    if arguments.scored >= tokens:
        raise ValueError(
            f"--scored is {arguments.scored}, but a passage is only {tokens} tokens; "
            "lower it, or use longer passages"
        )
    runs = cut(encoded, arguments.passages, tokens - len(start))
    if len(runs) < arguments.passages:
        print(f"kvtide: the text has room for only {len(runs)} of the passages", file=sys.stderr)
    generator = random.Random(arguments.seed)
    return [
        plant(start + run, arguments.facts, arguments.scored, runner.encode, generator)
        for run in runs
    ]


def _print_results(results: Sequence["Result"], free_tokens: int) -> None:
    print_table(
        ["cache", "budget", "peak", "share", "KL", "95% interval", "p99", "top-1", "facts", "same"],
        [
            [
                r.policy,
                r.budget,
                format_bytes(r.peak_bytes),
                f"{r.peak_bytes / results[0].peak_bytes:.1%}",
                f"{r.kl:.3g}",
                f"{r.kl_low:.3g} to {r.kl_high:.3g}",
                f"{r.kl_p99:.3g}",
                f"{r.top1_agreement:.1%}",
                f"{r.facts_recalled}/{r.facts_asked}",
                f"{statistics.median(r.first_divergence):g}/{free_tokens}",
            ]
            for r in results
        ],
    )
    print(
        "\nKL and top-1 agreement are against the stock cache, whose bytes are counted at 16 bits."
        "\n'lossless' is kvtide with room for everything: the noise floor."
        "\n'same' is the median number of greedy tokens before the first that differs."
    )
    for r in results:
        if r.backing_bytes:
            print(
                f"{r.policy} at {r.budget} also stores {format_bytes(r.backing_bytes)}; a scored "
                f"token makes {r.recalls_per_token:.1f} recalls, and reads "
                f"{format_bytes(round(r.read_bytes_per_token))}."
            )


def run(arguments: argparse.Namespace) -> None:
    if arguments.facts > len(NAMES):
        raise ValueError(f"--facts is {arguments.facts}, but a passage takes at most {len(NAMES)}")
    texts = [read_text(path) for path in arguments.texts]
    arguments.policy = arguments.policy or ["adaptive", "qevict"]
    settings = [
        (name, budget, options)
        for policy in arguments.policy
        for name, options in _variants(arguments, policy).items()
        for budget in arguments.budget or ["20%", "10%"]
    ]
    for _, budget, options in settings:
        shared.check_early(budget, options)
    if arguments.plot:
        require("hf", "matplotlib", "torch", "transformers")
        from kvtide._eval import plot

        plot.check_path(arguments.plot)

    from kvtide.hf import TideCache  # isort: skip  # First, as it says what to install.
    from kvtide._eval.study import Arm, compare
    from kvtide._eval.trial import Protocol
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    passages = _passages(runner, texts, arguments)
    tokens = len(passages[0].context)
    lossless = shared.cache_options(arguments, "adaptive") | Options(kv_types=None) | _UNBACKED
    arms = [Arm("lossless", "", TideCache(runner.model, "1TiB", **lossless))]
    for name, budget, options in settings:
        sized = options | Options(max_tokens=tokens)
        arms.append(Arm(name, budget, TideCache(runner.model, budget, **sized)))
    protocol = Protocol(arguments.chunk, arguments.scored, arguments.step, arguments.free_tokens)
    with progress("evaluating", (len(arms) + 1) * len(passages) * tokens) as advance:
        results = compare(runner, arms, passages, protocol, advance)

    title = f"{arguments.model}, {len(passages)} passages of {tokens:,} tokens"
    if arguments.json:
        print_json(
            {
                "model": arguments.model,
                "kernels": arms[0].cache.sequences[0].kernels,
                "tokens": tokens,
                "passages": len(passages),
                "seed": arguments.seed,
                **dataclasses.asdict(protocol),
                "results": [dataclasses.asdict(result) for result in results],
            }
        )
    else:
        print(title + "\n")
        _print_results(results, protocol.free_tokens)
    if arguments.plot:
        plot.plot(results[0], results[2:], title, arguments.plot)
