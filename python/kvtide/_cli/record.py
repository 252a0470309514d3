"""Record a model's queries, keys and values on a text, for kvtide replay."""

import argparse
import re
import sys
from pathlib import Path

from kvtide._cli import arguments as shared
from kvtide._cli.display import print_json, progress
from kvtide._core import format_bytes
from kvtide._extras import require
from kvtide._files import check_writable, replacing
from kvtide._text import read_text

NAME = "record"
EXAMPLE = "kvtide record HuggingFaceTB/SmolLM2-135M-Instruct report.txt -o trace.safetensors"

_DEFAULT_TOKENS = 4096


def _layer_list(text: str) -> list[int]:
    numbers: set[int] = set()
    for item in shared.comma_list(text):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers like 0,8,20-23")
        numbers.update(span)
    return sorted(numbers)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model(parser)
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the trace to write")
    parser.add_argument(
        "--tokens",
        type=shared.at_least(1),
        help=f"from its start (default: {_DEFAULT_TOKENS}, or what the text and model allow)",
    )
    parser.add_argument(
        "--prompt-tokens",
        type=shared.at_least(0),
        help="those that a replay gives in chunks (default: all but the last 256)",
    )
    parser.add_argument("--layers", type=_layer_list, help="such as 0,8,20-23 (default: all)")
    parser.add_argument(
        "--trace-dtype",
        choices=shared.DTYPES,
        help="the type to store (default: float16; bfloat16 if the model runs in that)",
    )
    parser.add_argument("--json", action="store_true", help="describe the trace as JSON")


def run(arguments: argparse.Namespace) -> None:
    text = read_text(arguments.text)
    check_writable(arguments.output)
    if arguments.output.exists() and arguments.output.samefile(arguments.text):
        raise ValueError(f"--output is the text itself, {arguments.text}; give another name")
    require("hf", "torch", "transformers", "safetensors")
    import safetensors.torch
    import torch

    from kvtide.hf._recorder import record
    from kvtide.hf._runner import Runner

    runner = Runner.load(arguments.model, arguments.dtype)
    tokens = runner.start_tokens() + runner.encode(text)
    room = runner.context_tokens or sys.maxsize
    count = arguments.tokens or min(_DEFAULT_TOKENS, len(tokens), room)
    runner.check_length(count, "lower --tokens")
    if count > len(tokens):
        raise ValueError(f"--tokens is {count}, but the text has only {len(tokens)}")
    if (arguments.prompt_tokens or 0) > count:
        raise ValueError(f"--prompt-tokens is {arguments.prompt_tokens}, of only {count} tokens")
    dtype = arguments.trace_dtype or ("bfloat16" if arguments.dtype == "bfloat16" else "float16")
    with progress("recording", count) as advance:
        tensors, metadata = record(
            runner,
            tokens[:count],
            arguments.layers,
            getattr(torch, dtype),
            arguments.chunk,
            advance,
        )
    metadata["model"] = arguments.model
    if arguments.prompt_tokens is not None:
        metadata["prompt_tokens"] = str(arguments.prompt_tokens)
    try:
        with replacing(arguments.output) as partial:
            safetensors.torch.save_file(tensors, partial, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {arguments.output}: {error}") from error

    layers, size = sum(name.endswith(".q") for name in tensors), arguments.output.stat().st_size
    if arguments.json:
        print_json(
            {"trace": str(arguments.output), "layers": layers, "tokens": count, "bytes": size}
        )
    else:
        print(
            f"{arguments.output}: {count:,} of the text's {len(tokens):,} tokens, in {layers} of "
            f"the model's layers ({format_bytes(size)})"
        )
