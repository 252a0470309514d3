"""The sidecar under load, and a whole model through it against the same in-process."""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from kvtide._cli.native import SERVER
from kvtide.client import connect

CLIENTS, SEQUENCES, LAYERS = 8, 8, 4
TOKENS = 4096


@contextlib.contextmanager
def server(*flags: str) -> Iterator[tuple[str, int]]:
    """Gives its address and its process id."""
    line = [str(SERVER), *flags]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            yield process.stderr.readline().split()[-1], process.pid
        finally:
            process.terminate()


def decode(address: str, seconds: float) -> list[float]:
    """One client, whose sequences take turns. Gives the time of each step."""
    noise = np.random.default_rng(0).standard_normal((4096, 15, 64), np.float32)
    times: list[float] = []
    with connect(address) as client:
        first = client.create(LAYERS, query_heads=9, kv_heads=3, head_dim=64, budget="1MiB")
        for layer in range(LAYERS):
            first.attend(layer, *np.split(noise[:2048], [9, 12], axis=1))  # Past its budget.
        caches = [first, *(first.fork() for _ in range(SEQUENCES - 1))]
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            for layer in range(LAYERS):
                for cache in caches:
                    row = np.split(noise[len(times) % len(noise)][None], [9, 12], axis=1)
                    start = time.perf_counter()
                    cache.attend(layer, *row)
                    times.append(time.perf_counter() - start)
    return times


def load(seconds: float) -> None:
    flags = ["--listen", "127.0.0.1:0", "--threads", "1"]
    with server(*flags) as (address, pid), multiprocessing.Pool(CLIENTS) as clients:
        running = clients.starmap_async(decode, [(address, seconds)] * CLIENTS)
        resident = []
        for _ in range(4):
            time.sleep(seconds / 4)
            resident.append(int(Path(f"/proc/{pid}/statm").read_text().split()[1]) // 256)
        times = np.concatenate(running.get())  # Raises any client's error.
    p50, p99 = 1e3 * np.quantile(times, [0.5, 0.99])
    print(
        f"{CLIENTS * SEQUENCES} sequences over TCP: {len(times) / seconds:.0f} steps a second, "
        f"p50 {p50:.2f} ms, p99 {p99:.2f} ms, no error; resident MiB by quarter: {resident}"
    )


def model(name: str) -> None:
    from kvtide.hf import TideCache
    from kvtide.hf._runner import Runner

    runner, generator = Runner.load(name), random.Random(0)
    prompt = [generator.randrange(1000, 10000) for _ in range(TOKENS)]
    with (
        tempfile.TemporaryDirectory() as folder,
        server("--listen", f"unix:{folder}/s", "--store", folder) as (address, _),
        connect(address) as client,
    ):
        local, remote = (
            TideCache(runner.model, "10%", max_tokens=TOKENS, server=s) for s in (None, client)
        )
        start = time.perf_counter()
        runner.read(local, prompt, 256, lambda _: None)
        reading = time.perf_counter() - start
        client.import_snapshot("talk", local.sequences[0].to_bytes())
        start = time.perf_counter()
        remote.resume("talk")
        resuming = time.perf_counter() - start
        times: list[list[float]] = [[], []]
        for token in prompt[:96]:
            for cache, own in zip((local, remote), times, strict=True):
                start = time.perf_counter()
                runner.step(cache, [token])
                own.append(time.perf_counter() - start)
    here, there = map(statistics.median, times)
    print(
        f"{TOKENS} tokens: a step takes {1e3 * here:.1f} ms in-process and {1e3 * there:.1f} ms "
        f"through the sidecar, which is {here / there:.0%} of the speed; reading the prompt takes "
        f"{reading:.1f} s and resuming {1e3 * resuming:.0f} ms, {reading / resuming:.0f} times less"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    load(arguments.seconds)
    model(arguments.model)


if __name__ == "__main__":
    main()
