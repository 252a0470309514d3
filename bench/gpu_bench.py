"""Runs kvtide_device_bench, and times PyTorch's SDPA in f16 on the same shapes.

It needs torch, and not the kvtide package.
"""

import argparse
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

QUERY_HEADS, KV_HEADS, DIM, TOKENS = 32, 8, 128, 32768


def seconds(work: Callable[[int], object], count: int) -> float:
    """The wall time of a call: the median of three rounds, after one to warm up."""
    rounds = []
    for _ in range(4):
        start = time.perf_counter()
        for i in range(count):
            work(i)
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / count)
    return statistics.median(rounds[1:])


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, DIM, device="cuda", dtype=torch.float16)


def prompt_seconds() -> float:
    q, k, v = (noise(1, heads, TOKENS) for heads in (QUERY_HEADS, KV_HEADS, KV_HEADS))
    return seconds(
        lambda _: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), 4
    )


def decode_seconds(batch: int) -> float:
    """The faster of two ways to put grouped queries to it. Layers take turns, as ours do."""
    layers = [[noise(batch, KV_HEADS, TOKENS) for _ in "kv"] for _ in range(max(1, 8 // batch))]
    by_head = noise(batch, QUERY_HEADS, 1)
    by_group = noise(batch, KV_HEADS, QUERY_HEADS // KV_HEADS)

    def attend(q: torch.Tensor) -> Callable[[int], object]:
        return lambda i: scaled_dot_product_attention(
            q, *layers[i % len(layers)], enable_gqa=q is by_head
        )

    return min(seconds(attend(q), 32) for q in (by_head, by_group))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="kvtide_device_bench")
    times = []
    line = [parser.parse_args().executable]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as ours:
        for said in ours.stdout or ():
            print(said, end="", flush=True)
            times += re.findall(r"^(prompt|batch (\d+)): ([\d.]+) us", said)
    print("\na layer     kvtide us    SDPA us  speed-up  aim")
    for name, batch, own in times:
        peer = 1e6 * (decode_seconds(int(batch)) if batch else prompt_seconds())
        aim = 3 if batch else 1
        print(f"{name:10} {own:>10} {peer:10.1f} {peer / float(own):9.2f} {aim:4}", flush=True)
    sys.exit(ours.returncode)


if __name__ == "__main__":
    main()
