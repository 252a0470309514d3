"""Find the heads that look things up, and write them as a profile for any kind of cache."""

import argparse
import dataclasses
from pathlib import Path

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, print_table
from kvtide._files import check_writable

NAME = "probe"
EXAMPLE = "kvtide probe HuggingFaceTB/SmolLM2-135M-Instruct -o profile.json"

_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("profile.json"), help="(default: profile.json)"
    )
    parser.add_argument(
        "--device", type=str.lower, default="cpu", help="cpu (the default), cuda or cuda:N"
    )
    parser.add_argument("--json", action="store_true", help="print the profile as JSON too")


def run(arguments: argparse.Namespace) -> None:
    check_writable(arguments.output)

    import kvtide.hf  # noqa: F401  # isort: skip  # First, as it says what to install.
    from kvtide.hf._probe import probe
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype, arguments.device)
    try:
        profile = probe(runner, arguments.chunk)
    except ValueError as error:
        raise ValueError(f"cannot probe {arguments.model!r}: {error}") from None
    profile.write(arguments.output)
    if arguments.json:
        print_json(dataclasses.asdict(profile))
        return
    heads = [
        (head.lookup, layer.number, index)
        for layer in profile.layers
        for index, head in enumerate(layer.heads)
    ]
    sharpest = sorted(heads, reverse=True)[:_SHOWN]
    print_table(
        ["layer", "KV head", "look-up"],
        [[str(layer), str(head), f"{lookup:.3g}"] for lookup, layer, head in sharpest],
        0,
    )
    print(f"\nThese are the sharpest of {len(heads)} KV heads. Wrote {arguments.output}.")
