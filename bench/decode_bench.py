"""One layer's attention through Cache, beside llama.cpp's ggml, ik_llama.cpp's, and a plain read.

A *round* is 32 decode steps, which holds one routing, or else one chunk. A time is the median over
the rounds of their means, and its spread is half their range.
"""

import argparse
import dataclasses
import json
import subprocess
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from kvtide._cli.display import print_table

ROUND = 32
CHUNK = 512
PEERS = ["ggml-f16", "ggml-q8_0", "ggml-q4_0", "ik-f16", "ik-q8_0", "ik-q6_0"]
OURS = ["hot", "tide4", "adaptive"]


@dataclasses.dataclass(frozen=True)
class Times:
    """In milliseconds. `managing` is the part of each step that is not attention."""

    rounds: NDArray[np.float64]
    managing: NDArray[np.float64]
    error: float

    @property
    def ms(self) -> float:
        return float(np.median(self.rounds.mean(1)))

    @property
    def spread(self) -> float:
        return float(np.ptp(self.rounds.mean(1)) / 2 / self.ms)


@dataclasses.dataclass(frozen=True)
class Bench:
    program: Path
    kernels: str

    def run(self, names: list[str], rounds: int, **shape: int | Path) -> dict[str, Times]:
        """Also gives "read", and as "peer" the fastest of any peer's types."""
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in shape.items()]
        flags += [
            f"--steps={rounds * (1 if 'chunk' in shape else ROUND)}",
            "--kernels",
            self.kernels,
        ]
        output = subprocess.check_output([self.program, *flags, *names])
        times = {
            name: Times(
                1e3 * np.reshape(record["seconds"], (rounds, -1)),
                1e3 * np.array(record.get("managing_seconds", [])),
                record.get("error", 0),
            )
            for name, record in json.loads(output)["contenders"].items()
        }
        peers = [times[name] for name in PEERS if name in times]
        return times | ({"peer": min(peers, key=lambda t: t.ms)} if peers else {})


def draw(times: dict[str, Times], path: Path) -> None:
    labels = {
        name: name.replace("ggml-", "llama.cpp ").replace("ik-", "ik_llama.cpp ") for name in PEERS
    } | {
        "read": "only reading the f16 cache",
        "hot": "kvtide f16",
        "tide4": "kvtide 4 bits",
        "adaptive": "kvtide adaptive, 10%",
    }
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if name in OURS else "silver" for name in labels]
    bars = axes.barh(list(labels.values()), [times[name].ms for name in labels], color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("ms for one layer's decode step at 32,768 tokens, one thread")
    figure.savefig(path, dpi=110)


def compare(bench: Bench, **workload: Path) -> dict[str, Times]:
    """Prints a token's times and a chunk's, and gives the token's."""
    names = [*PEERS, "hot", "tide8", "tide4", "tide2", "adaptive", "adaptive-x2"]
    # On a trace it recalls exact pages, and so could not be checked against its own rows.
    names += [] if workload else ["adaptive-backed"]
    token = bench.run(names, 5, **workload)
    # llama.cpp takes many seconds over a chunk of any type but f16.
    chunk = bench.run(["ggml-f16", *PEERS[3:], *OURS], 3, chunk=CHUNK, **workload)

    def cells(times: dict[str, Times], name: str) -> list[str]:
        if name not in times:
            return [""] * 3
        own = times[name]
        return [f"{own.ms:.2f}", f"{own.spread:.0%}", f"{times['peer'].ms / own.ms:.2f}"]

    rows = [["read", *cells(token, "read"), "", "", "", ""]]
    rows += [[n, *cells(token, n), *cells(chunk, n), f"{token[n].error:.1e}"] for n in names]
    columns = ["spread", "speed-up"]
    print_table(["cache", "a token, ms", *columns, "a chunk, ms", *columns, "error"], rows)
    return token


def gaussian(bench: Bench) -> None:
    compare(bench)


def shapes(bench: Bench) -> None:
    cases = [{"head_dim": 64}, {"query_heads": 8}, {"query_heads": 56}]
    cases += [{"tokens": tokens} for tokens in (32, 128, 512, 2048, 8192, 131072)]
    rows = []
    for shape in cases:
        # A tenth of a shorter context does not hold the recent tokens.
        names = OURS if shape.get("tokens", 2048) >= 2048 else OURS[:2]
        times = bench.run([*PEERS, *names], 3, **shape)
        ((name, value),) = shape.items()
        ratios = [f"{times['peer'].ms / times[n].ms:.1f}" if n in names else "" for n in OURS]
        rows.append([f"{name} {value:,}", f"{times['peer'].ms:.2f}", *ratios])
    print_table(["shape", "the fastest peer, ms", *OURS], rows)


def latent(bench: Bench) -> None:
    """DeepSeek-V3's layer: 128 heads over a latent of 512 and a rotary part of 64."""
    names = [*PEERS, "hot", "tide4", "tide2", "adaptive"]
    times = bench.run(names, 5, query_heads=128, kv_heads=1, head_dim=576, latent_dim=512)
    ggml = min(times[name].ms for name in PEERS if name.startswith("ggml"))
    rows = []
    for name in names:
        own = times[name]
        ratios = [f"{ms / own.ms:.2f}" for ms in (ggml, times["peer"].ms)]
        rows.append([name, f"{own.ms:.2f}", f"{own.spread:.0%}", *ratios, f"{own.error:.1e}"])
    print_table(["latent", "a token, ms", "spread", "over llama.cpp", "over any", "error"], rows)


def policy(bench: Bench) -> None:
    """Routing, with its recoding, is what managing takes beyond that of the median step."""
    rows = []
    for tokens in (32768, 65536, 131072):
        own = bench.run(["adaptive"], 8 if tokens == 32768 else 2, layers=32, tokens=tokens)
        step, managing = own["adaptive"].rounds, own["adaptive"].managing
        routing = ROUND * (managing.mean() - np.median(managing))
        times = [f"{ms:.1f}" for ms in (*np.quantile(step, [0.5, 0.99]), routing)]
        shares = [f"{routing / step.mean():.3f}", f"{managing.mean() / step.mean():.2%}"]
        rows.append([f"{tokens:,}", *times, *shares])
    print_table(["tokens", "median ms", "p99", "a routing", "in steps", "all managing"], rows, 0)


def threads(bench: Bench) -> None:
    times = bench.run(["adaptive", "adaptive-x2"], 5, layers=32)
    rows = []
    for name in ("adaptive", "read"):
        one, two = times[name].ms, times[f"{name}-x2"].ms
        rows.append([name, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"])
    print_table(["32 layers", "one thread, ms", "two", "speed-up"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="kvtide_bench")
    parts = (gaussian, shapes, latent, policy, threads)
    parser.add_argument("--only", choices=["recorded", *(part.__name__ for part in parts)])
    parser.add_argument("--kernels", default="")
    parser.add_argument("--trace", type=Path, required=True, help="from record_trace.py")
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    bench = Bench(arguments.program.resolve(), arguments.kernels)
    if arguments.only in (None, "recorded"):
        times = compare(bench, trace=arguments.trace)
        if arguments.chart:
            draw(times, arguments.chart)
    for part in parts:
        if arguments.only in (None, part.__name__):
            part(bench)


if __name__ == "__main__":
    main()
