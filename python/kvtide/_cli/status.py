"""Show what a sidecar holds."""

import argparse
import dataclasses

from kvtide._cli.display import print_json, print_table
from kvtide._core import format_bytes

NAME = "status"
EXAMPLE = "kvtide status --server unix:kvtide.sock"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--server", help="unix:PATH or HOST:PORT (default: that of kvtide serve)")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def run(arguments: argparse.Namespace) -> None:
    from kvtide.client import connect

    with connect(arguments.server, transport="inline") as client:
        info, sequences = client.info(), client.sequences()
        snapshots = [] if info["store"] == "none" else client.snapshots()
    if arguments.json:
        live = [{"sequence": number, **stats} for number, stats in sequences.items()]
        parked = list(map(dataclasses.asdict, snapshots))
        print_json({"server": info, "sequences": live, "snapshots": parked})
        return
    print(
        f"kvtide {info['version']} on the {info['kernels']} kernels has reserved "
        f"{format_bytes(info['reserved_bytes'])} of {format_bytes(info['memory_bytes'])}. "
        f"Store: {info['store']}.\n"
    )
    sizes = ("hot_bytes", "warm_bytes", "budget_bytes")
    print_table(
        ["sequence", "tokens", "hot", "warm", "budget"],
        [
            [str(number), f"{stats.tokens_seen:,}", *(format_bytes(stats[size]) for size in sizes)]
            for number, stats in sequences.items()
        ],
    )
    print()
    print_table(
        ["snapshot", "bytes", "hours left"],
        [
            [repr(s.name), format_bytes(s.bytes), f"{s.expires_in_ms / 3.6e6:.1f}"]
            for s in snapshots
        ],
    )
