"""Answer a prompt about a document, inside a KV budget."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table, progress
from kvtide._core import format_bytes, policy_names, traits_of
from kvtide._options import AMPLE
from kvtide._precheck import check_early
from kvtide._reports import Stats
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide.client import Client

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
        f"(default: 10%%, of at least {_LEAST_DEFAULT_TOKENS} tokens; ample for fixed)",
    )
    parser.add_argument(
        "--policy",
        default="adaptive",
        help=f"{', '.join(policy_names())} (default: adaptive)",
    )
    parser.add_argument(
        "--max-new-tokens", type=shared.at_least(1), default=128, help="(default: 128)"
    )
    parser.add_argument("--json", action="store_true", help="print the answer and memory as JSON")
    shared.add_cache(parser)
    group = parser.add_argument_group("sidecar options")
    group.add_argument("--server", help="unix:PATH or HOST:PORT of a sidecar to hold the cache")
    group.add_argument("--park", metavar="NAME", help="keep the conversation there afterwards")
    group.add_argument("--resume", metavar="NAME", help="go on with one, under its own budget")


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


def _connect(arguments: argparse.Namespace) -> "Client | None":
    """Also refuses now what would otherwise fail only after the model has run."""
    if arguments.server is None:
        if arguments.park is not None or arguments.resume is not None:
            raise ValueError("--park and --resume need --server")
        return None
    if arguments.device != "cpu" or arguments.threads or arguments.kernels:
        raise ValueError("with --server, the device, threads and kernels are the server's")
    if arguments.park is not None and not 1 <= len(arguments.park.encode()) <= 100:
        raise ValueError("--park takes a name of 1 to 100 bytes")
    from kvtide.client import connect

    client = connect(arguments.server)
    if arguments.park is not None or arguments.resume is not None:
        names = [snapshot.name for snapshot in client.snapshots()]
        if arguments.resume not in (None, *names):
            raise ValueError(f"there is no snapshot named {arguments.resume!r}; see kvtide status")
    return client


def _history(note: bytes, seen: int) -> list[int]:
    """The tokens of a conversation that this command parked."""
    try:
        tokens = [int(token) for token in json.loads(note)["tokens"]]
    except (ValueError, LookupError, TypeError):
        tokens = []
    if len(tokens) != seen + 1:
        raise ValueError("that snapshot has no token ids; resume only what --park has kept")
    return tokens


def run(arguments: argparse.Namespace) -> None:
    if not arguments.prompt.strip():
        raise ValueError("--prompt is empty; give a question or an instruction")
    document = "" if arguments.document is None else read_text(arguments.document).strip() + "\n\n"
    default = AMPLE if traits_of(arguments.policy).takes_kv_types else "10%"
    budget = default if arguments.budget is None else arguments.budget
    options = shared.cache_options(arguments, arguments.policy)
    # A sidecar knows its own places for a backing store.
    remote_backing = arguments.server is not None and arguments.backing is not None
    check_early(budget, options | {"backing": "memory"} if remote_backing else options)
    client = _connect(arguments)
    if client is not None:
        options["device"] = None

    from kvtide.hf import TideCache
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    before, after = runner.chat_frame()
    message = runner.encode(document + arguments.prompt) + after
    length = len(before + message) + arguments.max_new_tokens
    sized_by_run = arguments.budget and arguments.resume is None
    options["max_tokens"] = length if sized_by_run else max(length, _LEAST_DEFAULT_TOKENS)
    cache = TideCache(runner.model, budget, server=client, probe=arguments.probe, **options)
    if arguments.resume is not None:
        before = runner.next_turn(_history(cache.resume(arguments.resume), cache.get_seq_length()))
    tokens = before + message
    runner.check_length(
        len(tokens) + arguments.max_new_tokens, "shorten the document or lower --max-new-tokens"
    )
    unread = tokens[cache.get_seq_length() : -1]
    with progress("reading", len(unread)) as advance:
        runner.read(cache, unread, arguments.chunk, advance)
    streamer = None if arguments.json else runner.streamer()
    answer = runner.answer(cache, tokens, arguments.max_new_tokens, streamer)
    kernels, stats = cache.sequences[0].kernels, cache.stats()
    if arguments.park is not None:
        cache.park(arguments.park, note=json.dumps({"tokens": tokens + answer}).encode())
    if arguments.json:
        print_json({"answer": runner.decode(answer), "kernels": kernels, "stats": dict(stats)})
    else:
        _print_memory(stats, kernels)
