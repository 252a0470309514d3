"""Decoding a whole model through TideCache and through transformers' caches, at several lengths.

The caches take turns token by token, so that all meet the same noise from the machine. A time is
the median over rounds of 32 steps of their means, so it includes routing. Before every
step, the backing store's file is dropped from the system's page cache.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from kvtide._cli.display import print_table, progress
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

ROOT = Path(__file__).parent.parent
ROUNDS, ROUND = 3, 32
CHUNK = 256


def forget_nameless_files() -> None:
    for link in Path("/proc/self/fd").iterdir():
        if link.is_file() and link.stat().st_nlink == 0:
            os.fdatasync(int(link.name))
            os.posix_fadvise(int(link.name), 0, 0, os.POSIX_FADV_DONTNEED)


def timed_step(runner: Runner, cache: Any, tokens: list[int]) -> float:
    forget_nameless_files()
    start = time.perf_counter()
    runner.step(cache, tokens)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[200, 1000, 2000, 4000, 7500])
    parser.add_argument("--backing", default="/var/tmp", help="a directory on a disk")
    arguments = parser.parse_args()
    runner = Runner.load(arguments.model)
    longest = max(arguments.lengths)
    caches = [
        runner.stock_cache(),
        transformers.QuantizedCache("quanto", runner.model.config, nbits=4),
        TideCache(runner.model, "10%", max_tokens=longest),
        TideCache(runner.model, "10%", max_tokens=longest, backing=arguments.backing),
    ]
    paths = [ROOT / "examples/handbook.txt", *sorted(ROOT.glob("docs/*.md"))]
    text = runner.encode("".join(path.read_text() for path in paths))

    def each(count: int) -> list[float]:
        tokens = text[caches[0].get_seq_length() :][:count]
        return [timed_step(runner, cache, tokens) for cache in caches]

    rows = []
    prompt = np.zeros(len(caches))
    with progress("measuring", len(arguments.lengths)) as advance:
        for length in sorted(arguments.lengths):
            while (missing := length - caches[0].get_seq_length()) > 0:
                prompt += each(min(CHUNK, missing))
            steps = np.array([[each(1) for _ in range(ROUND)] for _ in range(ROUNDS)])
            stock, quantized, ours, backed = np.median(steps.mean(1), axis=0)
            tails = np.quantile(steps, 0.99, axis=(0, 1))
            times = [f"{ms:.1f}" for ms in (stock, tails[0], ours, tails[2])]
            ratios = [stock / ours, quantized / ours, prompt[0] / prompt[2], backed / ours]
            rows.append([f"{length:,}", *times, *(f"{ratio:.2f}" for ratio in ratios)])
            advance(1)
    header = ["tokens", "stock ms", "p99", "kvtide ms", "p99", "vs stock", "vs QuantizedCache"]
    print_table([*header, "prompt vs stock", "time with backing"], rows, 0)


if __name__ == "__main__":
    main()
