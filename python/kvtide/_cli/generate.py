"""Answer a prompt about a document, inside a KV budget."""

import argparse
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvtide._cli import arguments as shared
from kvtide._cli import parking
from kvtide._cli.display import print_json, print_table, progress
from kvtide._core import format_bytes, policy_names, traits_of
from kvtide._options import AMPLE, SHARE_FLOOR_TOKENS
from kvtide._precheck import check_early
from kvtide._reports import Stats
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide.hf import TideCache
    from kvtide.hf._runner import Runner

NAME = "generate"
EXAMPLE = (
    "kvtide generate HuggingFaceTB/SmolLM2-135M-Instruct --document report.txt "
    '--prompt "Who wrote this?" --budget 10%'
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("-p", "--prompt", required=True, help="the question or instruction")
    parser.add_argument("-d", "--document", type=Path, help="a text file to put before the prompt")
    parser.add_argument(
        "--budget",
        help="a size such as 32MiB, or a share of the 16-bit cache that this run would fill "
        f"(default: 10%%, of at least {SHARE_FLOOR_TOKENS} tokens; ample for fixed)",
    )
    parser.add_argument(
        "--policy",
        help=f"{', '.join(policy_names())} (default: adaptive)",
    )
    parser.add_argument(
        "--max-new-tokens", type=shared.at_least(1), default=128, help="(default: 128)"
    )
    parser.add_argument("--json", action="store_true", help="print the answer and memory as JSON")
    shared.add_cache(parser)
    parking.add_arguments(parser)


def _print_memory(stats: Stats, kernels: str) -> None:
    print()
    print_table(
        ["tier", "windows", "bytes"],
        [
            ["hot", f"{stats.hot_windows:,}", format_bytes(stats.hot_bytes)],
            ["warm", f"{stats.warm_windows:,}", format_bytes(stats.warm_bytes)],
            ["cold", f"{stats.cold_windows:,}", format_bytes(0)],
            ["bookkeeping", "", format_bytes(stats.overhead_bytes)],
        ],
    )
    print(
        f"\n{stats.tokens_seen:,} tokens, with a peak of {format_bytes(stats.peak_bytes)} "
        f"for a budget of {format_bytes(stats.budget_bytes)}, on the {kernels} kernels."
    )
    if stats.backing_limit_bytes:
        print(
            f"The backing store holds {format_bytes(stats.backing_bytes)} more, and its index "
            f"{format_bytes(stats.index_bytes)}; there were "
            f"{stats.recalls:,} recalls, and {format_bytes(stats.backing_read_bytes)} was read."
        )


def _new_cache(runner: "Runner", budget: str, tokens: int, **options: Any) -> "TideCache":
    """A share is of `tokens`, or of more if that would not hold the recent ones."""
    from kvtide.hf import TideCache

    def sized(most: int) -> TideCache:
        return TideCache(runner.model, budget, max_tokens=most, **options)

    try:
        return sized(tokens)
    except ValueError:
        if "%" not in budget or tokens >= SHARE_FLOOR_TOKENS:
            raise
    cache = sized(SHARE_FLOOR_TOKENS)
    warnings.warn(
        f"{budget} of {tokens} tokens cannot hold the recent ones, so the budget is {budget} of "
        f"{SHARE_FLOOR_TOKENS}",
        stacklevel=1,
    )
    return cache


def _resize(runner: "Runner", cache: "TideCache", budget: str, tokens: int) -> None:
    """The cache's own shares, and its lossless, are of the length that it began with."""
    options = parking.sizing(cache)
    tokens = max(tokens, options.pop("max_tokens", 0))
    alike = _new_cache(runner, budget, tokens, probe=False, **options)
    cache.set_budget(alike.stats().budget_bytes)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("--prompt is empty; give a question or an instruction")
    document = "" if arguments.document is None else read_text(arguments.document).strip() + "\n\n"
    policy = arguments.policy or "adaptive"
    default = AMPLE if traits_of(policy).takes_kv_types else "10%"
    budget = default if arguments.budget is None else arguments.budget
    options = shared.cache_options(arguments, policy)
    # A sidecar knows its own places for a backing store.
    remote_backing = arguments.server is not None and arguments.backing is not None
    check_early(budget, options | {"backing": "memory"} if remote_backing else options)
    client = parking.connect(arguments, options)
    if client is not None:
        options["device"] = None

    from kvtide.hf._chunks import outgrows_short_rope
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    before, after = runner.chat_frame()
    message = runner.encode(document + arguments.prompt) + after
    length = len(before + message) + arguments.max_new_tokens
    is_new = arguments.resume is None
    if arguments.budget is None or not is_new:
        length = max(length, SHARE_FLOOR_TOKENS)
    cache = _new_cache(
        runner, budget, length, server=client, probe=arguments.probe and is_new, **options
    )
    if not is_new:
        before = runner.next_turn(parking.resume(cache, arguments))
        if arguments.budget is not None:
            _resize(runner, cache, budget, len(before + message) + arguments.max_new_tokens)
    tokens = before + message
    runner.check_length(
        len(tokens) + arguments.max_new_tokens, "shorten the document or lower --max-new-tokens"
    )
    held = cache.get_seq_length()
    starts_again = held and outgrows_short_rope(runner.text_config, held, len(tokens))
    unread = [] if starts_again else tokens[held:-1]  # Only `generate` knows how to.
    with progress("reading", len(unread)) as advance:
        runner.read(cache, unread, arguments.chunk, advance)
    streamer = None if arguments.json else runner.streamer()
    answer = runner.answer(cache, tokens, arguments.max_new_tokens, streamer)
    kernels, stats = cache.sequences[0].kernels, cache.stats()
    if arguments.park is not None:
        parking.park(cache, arguments, tokens + answer)
    if arguments.json:
        print_json({"answer": runner.decode(answer), "kernels": kernels, "stats": dict(stats)})
    else:
        _print_memory(stats, kernels)
