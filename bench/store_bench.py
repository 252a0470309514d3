"""The sidecar's stores when they are crowded, when it stops, and for a very large snapshot."""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import kvtide

sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
from sidecar import Server, filled
from valkey import Valkey

CROWD, OTHER_KEYS, LIVE = 50_000, 1_000_000, 3_000
LARGE_MIB = 1640


@contextlib.contextmanager
def running(kind: str, *flags: str) -> Iterator[tuple[Any, Any]]:
    """A server on a new store, and its Valkey if it has one."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        valkey = None
        if kind == "valkey":
            valkey = stack.enter_context(Valkey(folder, "--enable-debug-command", "local"))
        server = Server(folder, "--store", valkey.url if valkey else f"{folder}/store", *flags)
        stack.callback(server.stop)
        yield server, valkey


def crowded(kind: str) -> None:
    """The two stores take turns, so that both meet the same disk and neighbours."""
    tiny = kvtide.Cache(1, query_heads=1, kv_heads=1, head_dim=8, budget="1MiB").to_bytes()
    with running(kind) as (few, _), running(kind) as (many, valkey):
        clients = [few.connect(), many.connect()]
        for client, count in zip(clients, (10, CROWD), strict=True):
            for number in range(count):
                client.import_snapshot(f"other {number}", tiny)
        if valkey:
            valkey.call("DEBUG", "POPULATE", OTHER_KEYS)
        caches = [filled(client.create) for client in clients]
        seconds = np.zeros((300, 2, 2))
        for turn in seconds:
            for took, client, cache in zip(turn, clients, caches, strict=True):
                start = time.perf_counter()
                cache.park("name", keep=True)
                parked = time.perf_counter()
                client.resume("name")
                took[:] = parked - start, time.perf_counter() - parked
        for call, (alone, beside) in zip(("park", "resume"), np.median(seconds, 0).T, strict=True):
            print(
                f"{kind}: a {call} takes {1e3 * alone:.2f} ms beside 10 snapshots, and "
                f"{1e3 * beside:.2f} beside {CROWD:,}: {beside / alone:.2f} times"
            )
        print(f"{kind}: peaks of {few.peak_bytes() >> 20} and {many.peak_bytes() >> 20} MiB")


def stopping(kind: str) -> None:
    with running(kind) as (server, _):
        first = filled(server.connect().create)
        caches = [first, *(first.fork() for _ in range(LIVE - 1))]
        start = time.perf_counter()
        status = server.stop()
        seconds = time.perf_counter() - start
        server.start()
        parked = len(server.connect().snapshots())
        print(
            f"{kind}: SIGTERM parks {parked:,} of {len(caches):,} in {seconds:.1f} s; exit {status}"
        )


def large_snapshot() -> bytes:
    """Sliding layers keep every page, and are quick to fill."""
    layers, tokens = LARGE_MIB // 2, 512
    shape = {"query_heads": 8, "kv_heads": 8, "head_dim": 128, "sliding_window": tokens}
    cache = kvtide.Cache(layers, **shape, budget="lossless", max_tokens=tokens, threads=2)
    noise = np.random.default_rng(0)
    for layer in range(layers):
        cache.attend(layer, *[noise.standard_normal((tokens, 8, 128), np.float32)] * 3)
    return cache.to_bytes()


def large(kind: str, snapshot: bytes) -> None:
    budget = kvtide.Cache.from_bytes(snapshot).stats().budget_bytes
    for limit in (1 << 20, budget):
        with running(kind, "--memory", str(limit)) as (server, _):
            client, start = server.connect(timeout=600), time.perf_counter()
            client.import_snapshot("name", snapshot)
            if limit == budget:
                client.resume("name").park("name")
            same = client.export_snapshot("name") == snapshot
            print(
                f"{kind}: {len(snapshot) / 2**30:.2f} GiB is imported"
                f"{', resumed, parked' * (limit == budget)} and exported in "
                f"{time.perf_counter() - start:.0f} s, {'unchanged' if same else 'CHANGED'}; "
                f"a peak of {server.peak_bytes() >> 20} MiB with --memory {limit >> 20}MiB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["crowded", "stopping", "large"])
    only = parser.parse_args().only
    snapshot = large_snapshot() if only in (None, "large") else b""
    for kind in ("directory", "valkey"):
        if only in (None, "crowded"):
            crowded(kind)
        if only in (None, "stopping"):
            stopping(kind)
        if snapshot:
            large(kind, snapshot)


if __name__ == "__main__":
    main()
