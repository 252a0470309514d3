"""A replay's time against the stock model's on the same prompt, and its memory against length."""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

from kvtide._cli.native import REPLAY
from kvtide._text import read_text
from kvtide.hf._recorder import record
from kvtide.hf._runner import Runner

TOKENS = 2048
ROUNDS = 3
DOCUMENT = Path(__file__).parents[1] / "examples" / "handbook.txt"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def replay(path: Path) -> int:
    """Plays adaptive, with evict and exact attention beside it. Gives the peak resident KiB."""
    line = ["time", "-f", "%M", str(REPLAY), str(path), "--compare", "adaptive"]
    return int(subprocess.run(line, capture_output=True, check=True).stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    runner = Runner.load(parser.parse_args().model)
    tokens = runner.encode(read_text(DOCUMENT))[:TOKENS]
    tensors, metadata = record(runner, tokens, None, torch.float16, 128, lambda _: None)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace"
        safetensors.torch.save_file(tensors, path, metadata)
        works = (lambda: runner.step(runner.stock_cache(), tokens), lambda: replay(path))
        rounds = [[seconds(work) for work in works] for _ in range(ROUNDS)]
        stock, ours = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{TOKENS} tokens: model {stock:.2f} s, replay {ours:.2f} s, {ours / stock:.2f} times"
        )

        two_layers = list(tensors.items())[:6]
        for times in (1, 10):
            safetensors.torch.save_file({n: x.repeat(times, 1, 1) for n, x in two_layers}, path)
            print(f"two layers of {times * TOKENS} tokens: {replay(path) / 1024:.0f} MiB resident")


if __name__ == "__main__":
    main()
