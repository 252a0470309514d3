"""Answer a prompt about a document, inside a KV budget."""

import argparse
from pathlib import Path

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table, progress
from kvtide._core import format_bytes
from kvtide._reports import Stats
from kvtide._text import read_text

NAME = "generate"
EXAMPLE = (
    "kvtide generate HuggingFaceTB/SmolLM2-135M-Instruct --document report.txt "
    '--prompt "Who wrote this?" --budget 10%'
)

# A tenth of a shorter conversation would barely hold its recent tokens.
_LEAST_DEFAULT_TOKENS = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("-p", "--prompt", required=True, help="the question or instruction")
    parser.add_argument("-d", "--document", type=Path, help="a text file to put before the prompt")
    parser.add_argument(
        "--budget",
        help="a size such as 32MiB, or a share of the 16-bit cache that this run would fill "
        f"(default: 10%%, of at least {_LEAST_DEFAULT_TOKENS} tokens)",
    )
    parser.add_argument(
        "--policy",
        default="adaptive",
        help="adaptive (the default), qevict, evict, recent or fixed",
    )
    parser.add_argument(
        "--max-new-tokens", type=shared.at_least(1), default=128, help="(default: 128)"
    )
    parser.add_argument("--json", action="store_true", help="print the answer and memory as JSON")
    shared.add_cache(parser)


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


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("--prompt is empty; give a question or an instruction")
    document = "" if arguments.document is None else read_text(arguments.document).strip() + "\n\n"
    budget = "10%" if arguments.budget is None else arguments.budget
    options = shared.cache_options(arguments, arguments.policy)
    shared.check_early(budget, options)

    from kvtide.hf import TideCache
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    before, after = runner.chat_frame()
    tokens = before + runner.encode(document + arguments.prompt) + after
    length = len(tokens) + arguments.max_new_tokens
    runner.check_length(length, "shorten the document or lower --max-new-tokens")
    options["max_tokens"] = length if arguments.budget else max(length, _LEAST_DEFAULT_TOKENS)
    cache = TideCache(runner.model, budget, **options)
    with progress("reading", len(tokens) - 1) as advance:
        runner.read(cache, tokens[:-1], arguments.chunk, advance)
    streamer = None if arguments.json else runner.streamer()
    answer = runner.answer(cache, tokens, arguments.max_new_tokens, streamer)
    kernels = cache.sequences[0].kernels
    if arguments.json:
        print_json({"answer": answer, "kernels": kernels, "stats": dict(cache.stats())})
    else:
        _print_memory(cache.stats(), kernels)
