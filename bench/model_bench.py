"""Decoding a whole model through TideCache and through the stock cache, at several lengths.

The two caches take turns token by token, so that both meet the same noise from the machine.
"""

import argparse
import random
import statistics
import time
from typing import Any

from kvtide._cli.display import print_table, progress
from kvtide.hf import TideCache
from kvtide.hf._runner import Runner

STEPS = 64
CHUNK = 256


def timed_step(runner: Runner, cache: Any, tokens: list[int]) -> float:
    start = time.perf_counter()
    runner.step(cache, tokens)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--lengths", type=int, nargs="+", default=[200, 500, 1000, 2000, 4000, 7500]
    )
    arguments = parser.parse_args()
    runner = Runner.load(arguments.model)
    longest = max(arguments.lengths)
    caches = [runner.stock_cache(), TideCache(runner.model, "10%", max_tokens=longest)]
    generator = random.Random(0)

    def both(count: int) -> list[float]:
        tokens = [generator.randrange(1000, 10000) for _ in range(count)]
        return [timed_step(runner, cache, tokens) for cache in caches]

    rows = []
    prompt = [0.0, 0.0]
    with progress("measuring", len(arguments.lengths)) as advance:
        for length in sorted(arguments.lengths):
            while (missing := length - caches[0].get_seq_length()) > 0:
                prompt = [a + b for a, b in zip(prompt, both(min(CHUNK, missing)), strict=True)]
            steps = zip(*(both(1) for _ in range(STEPS)), strict=True)
            stock, ours = (statistics.median(times) for times in steps)
            figures = [1e3 * stock, 1e3 * ours, stock / ours, prompt[0] / prompt[1]]
            rows.append([f"{length:,}", *(f"{figure:.2f}" for figure in figures)])
            advance(1)
    print_table(["tokens", "stock ms", "kvtide ms", "decode speed-up", "prompt speed-up"], rows, 0)


if __name__ == "__main__":
    main()
