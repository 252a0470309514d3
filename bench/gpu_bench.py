"""One layer's decode step on a GPU, through Cache and through PyTorch's SDPA in f16, in turns.

It needs torch, and not the kvtide package: our side is the executable kvtide_device_bench.
"""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

QUERY_HEADS, KV_HEADS, DIM = 32, 8, 128
TARGETS = {"tide4": 1.5, "adaptive": 3.0}


def seconds(device: str, work: Callable[[int], object], count: int = 32) -> float:
    """The wall time of a call, once the first calls have warmed it up."""
    for _ in range(2):
        start = time.perf_counter()
        for i in range(count):
            work(i)
        torch.zeros(1, device=device).item()  # Waits for the device.
    return (time.perf_counter() - start) / count


def bandwidth(device: str) -> float:
    """Bytes a second, for a plain read."""
    data = torch.ones(1 << 28, device=device)
    return data.nbytes / seconds(device, lambda _: data.sum(), 4)


def sdpa_seconds(device: str, batch: int, tokens: int) -> float:
    """The faster of two ways to put grouped queries to it. Layers take turns, as ours do."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(batch, *shape, DIM, device=device, dtype=torch.float16)

    layers = [[noise(KV_HEADS, tokens) for _ in "kv"] for _ in range(max(1, 8 // batch))]
    by_head, by_group = noise(QUERY_HEADS, 1), noise(KV_HEADS, QUERY_HEADS // KV_HEADS)

    def attend(q: torch.Tensor) -> Callable[[int], object]:
        return lambda i: scaled_dot_product_attention(
            q, *layers[i % len(layers)], enable_gqa=q is by_head
        )

    return min(seconds(device, attend(q)) for q in (by_head, by_group))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="kvtide_device_bench")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    device, tokens = arguments.device, arguments.tokens
    read = bandwidth(device)
    name = "cpu" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name} reads {read / 1e9:.0f} GB/s. Medians of {arguments.rounds}, {tokens} tokens:")
    print("pages     batch  kvtide us  SDPA us  speed-up  target  share of bandwidth")
    for pages, target in TARGETS.items():
        line = [arguments.executable, device, str(tokens), pages]
        with subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as ours:
            assert ours.stdin and ours.stdout
            for batch in arguments.batches:
                rounds = []
                for _ in range(arguments.rounds):
                    print(batch, file=ours.stdin, flush=True)
                    if not (answer := ours.stdout.readline()):
                        raise SystemExit(f"{arguments.executable} failed")
                    rounds.append(
                        [*map(float, answer.split()), sdpa_seconds(device, batch, tokens)]
                    )
                step, size, peer = map(statistics.median, zip(*rounds, strict=True))
                print(
                    f"{pages:9} {batch:5} {1e6 * step:10.1f} {1e6 * peer:8.1f} {peer / step:9.2f} "
                    f"{target:7.1f} {size / step / read:19.0%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
