"""Clients that die or pause, and servers that stop."""

import signal
import threading
import time

import numpy as np
import pytest

import kvtide
from helpers import contents
from kvtide.client import LostError, NotFoundError
from kvtide.client._protocol import pb
from sidecar import SHAPE, feed, filled, script, until
from valkey import Valkey

# Forks a client for each line, which reaches that point and is killed.
DOOMED = """
import os, signal, sys, threading, time
from sidecar import SHAPE, connect, feed
for line in sys.stdin:
    if (child := os.fork()) == 0:
        client = connect(sys.argv[1])
        if line != "first\\n":
            cache = client.create(**SHAPE)
            feed(cache, 100)
        if line == "mid-step\\n":
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGKILL]).start()
            while True:
                feed(cache, 200)
        os.kill(os.getpid(), signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""

PAUSED = """
import sys
from sidecar import SHAPE, connect, feed
cache = connect(sys.argv[1]).create(**SHAPE)
feed(cache, 300)
print(cache.rescue_name, flush=True)
input()
try:
    feed(cache, 1)
except ConnectionError as error:
    print(type(error).__name__, error, flush=True)
"""


def stop_renewing(client):
    """Silences the client's thread, and leaves its calls working."""
    link = client._connection
    link._closed.set()
    link._renewer.join()
    link._closed = threading.Event()


def test_killed_clients_leave_nothing_behind(serve):
    server = serve("--lease", "1s", "--metrics", "127.0.0.1:0")
    feed(server.connect().create(**SHAPE), 1)
    until(lambda: server.metrics()["kvtide_sequences"] == 0)
    baseline = server.holdings()
    with script(DOOMED, server.address) as killer:
        for i in range(100):
            print(["first", "mid-step", "idle"][i % 3], file=killer.stdin, flush=True)
            assert int(killer.stdout.readline()) == -signal.SIGKILL
    until(lambda: server.metrics()["kvtide_sessions"] == 1)
    until(lambda: all(now <= then for now, then in zip(server.holdings(), baseline, strict=True)))
    assert server.metrics()["kvtide_reserved_bytes"] == 0
    assert server.metrics()['kvtide_rescues_total{outcome="dropped"}'] == 66


def test_a_paused_client_is_told_and_can_resume(serve, tmp_path):
    server = serve("--lease", "1s", "--store", tmp_path)
    with script(PAUSED, server.address) as process:
        name = process.stdout.readline().strip()
        process.send_signal(signal.SIGSTOP)
        until(lambda: f"parked {name}" in server.log)
        process.send_signal(signal.SIGCONT)
        print(file=process.stdin, flush=True)
        told = process.stdout.readline()
    assert told.startswith("LostError the session is lost: its lease of 1000 ms ran out")
    assert name in told
    local = kvtide.Cache(**SHAPE)
    feed(local, 300)
    assert contents(server.connect().resume(name)) == contents(local)


def test_decoding_goes_on_while_a_large_client_is_reaped(serve, tmp_path):
    with Valkey(tmp_path) as valkey:
        server, store = serve("--lease", "1s", "--store", valkey.url), valkey.process
        large, small = server.connect(), server.connect()
        other = small.create(**SHAPE)
        caches = [large.create(**SHAPE | {"budget": "64MiB", "sliding_window": 4096})]
        feed(caches[0], 4096)
        caches += [caches[0].fork() for _ in range(7)]
        store.send_signal(signal.SIGSTOP)  # The reaping cannot end until it goes on.
        stop_renewing(large)
        until(lambda: len(small.sequences()) == 1)
        for seed in range(50):
            feed(other, 1, seed)
        assert "parked" not in server.log
        store.send_signal(signal.SIGCONT)
        until(lambda: server.log.count("parked rescued") == 8)
        other.release()


def test_a_resume_goes_before_the_rescues_that_wait(serve, tmp_path):
    server = serve("--lease", "1s", "--store", tmp_path)
    lost, other = server.connect(), server.connect()
    caches = [filled(lost.create)]
    caches += [caches[0].fork() for _ in range(40)]
    with pytest.raises(NotFoundError, match="is live until its client has been silent"):
        other.resume(caches[-1].rescue_name)
    tmp_path.rename(away := tmp_path.with_suffix(".away"))  # Every rescue fails, and waits.
    stop_renewing(lost)
    until(lambda: server.log.count("cannot park") == len(caches))
    with pytest.raises(ConnectionError, match="cannot write"):
        other.resume(caches[-1].rescue_name)
    away.rename(tmp_path)
    assert other.resume(caches[-1].rescue_name).stats().tokens_seen == 300


def test_sigterm_with_a_dead_store_ends_and_says_so(serve, tmp_path):
    with Valkey(tmp_path) as valkey:
        server = serve("--store", valkey.url)
        cache = filled(server.connect().create)
        valkey.kill()
        assert server.stop() == 1
        assert f"cannot park {cache.rescue_name}, so it is lost" in server.log
        valkey.start()
        server.start()


def test_every_call_refuses_an_expired_handle(serve, tmp_path):
    server = serve("--lease", "1s", "--store", tmp_path)
    client = server.connect()
    cache = client.create(**SHAPE)
    feed(cache, 5)
    time.sleep(1.5)
    feed(cache, 1)  # Its thread has renewed the lease.
    stop_renewing(client)
    time.sleep(1.5)
    for attempt in (
        cache.stats,
        cache.fork,
        cache.reset,
        cache.release,
        lambda: cache.read(0),
        lambda: cache.tiers(0),
        lambda: cache.pin(0, 1),
        lambda: cache.truncate(5),
        lambda: cache.park("name"),
        lambda: feed(cache, 1),
        lambda: client.create(**SHAPE),
        lambda: client.resume(cache.rescue_name),
    ):
        with pytest.raises(LostError, match="ran out"):
            attempt()
    assert client.sequences() == {}
    assert server.connect().resume(cache.rescue_name).stats().tokens_seen == 6


def test_after_a_restart_an_old_handle_is_lost_and_aliases_nothing(serve, tmp_path):
    server = serve("--store", tmp_path)
    old = server.connect().create(**SHAPE)
    feed(old, 5)
    server.kill()
    server.start()
    client = server.connect()
    new = client.create(**SHAPE)
    assert new._handle.sequence == old._handle.sequence
    for attempt in (lambda: feed(old, 1), old.stats, old.release):
        with pytest.raises(LostError, match="the server has restarted"):
            attempt()
    assert new.stats().tokens_seen == 0
    with pytest.raises(NotFoundError):
        client.resume(old.rescue_name)


def test_sigterm_parks_what_is_live_and_closing_does_not(serve, tmp_path):
    server = serve("--store", tmp_path)
    cache, local = server.connect().create(**SHAPE), kvtide.Cache(**SHAPE)
    np.testing.assert_array_equal(feed(cache, 300), feed(local, 300))
    with server.connect() as closed:
        feed(dropped := closed.create(**SHAPE), 5)
    with pytest.raises(ValueError, match="closed"):
        dropped.stats()
    assert server.stop() == 0
    server.start()
    client = server.connect()
    assert [snapshot.name for snapshot in client.snapshots()] == [cache.rescue_name]
    np.testing.assert_array_equal(feed(client.resume(cache.rescue_name), 9), feed(local, 9))
    assert client.info()["epoch"] != cache._handle.session.epoch
    with pytest.raises(ValueError, match="session is missing"):
        client._connection.call("GetSequence", pb.Handle())


def test_a_half_step_is_parked_with_a_warning_and_is_undone_in_a_rescue(serve, tmp_path):
    server = serve("--store", tmp_path)
    cache = server.connect().create(**SHAPE)
    feed(cache, 300)
    shape = [(128, SHAPE[heads], SHAPE["head_dim"]) for heads in ("query_heads", *["kv_heads"] * 2)]
    cache.attend(0, *(np.ones(one, np.float32) for one in shape))
    with pytest.warns(UserWarning, match="half way"):
        cache.park("name", keep=True)
    assert server.stop() == 0
    server.start()
    client = server.connect()
    for name, longest in ((cache.rescue_name, 300), ("name", 428)):
        stats = client.resume(name).stats()
        assert (stats.tokens_seen, stats.whole_tokens) == (longest, 300)


def test_a_fork_and_a_new_budget_are_reserved_in_full(serve):
    client = serve("--memory", "3MiB").connect()
    cache = client.create(**SHAPE | {"budget": "1MiB"})
    feed(cache, 300)
    fork = cache.fork()
    assert client.info()["reserved_bytes"] == 2 << 20
    with pytest.raises(kvtide.BudgetError, match="the server's memory"):
        fork.set_budget("3MiB")
    fork.set_budget("2MiB")
    cache.pin(0, 300)
    with pytest.raises(kvtide.BudgetError, match="unpin"):
        cache.set_budget("100KiB")
    assert client.info()["reserved_bytes"] == 3 << 20
    cache.unpin(0, 300)
    cache.set_budget("100KiB")
    assert client.info()["reserved_bytes"] == (2 << 20) + (100 << 10)
    assert cache.stats().used_bytes <= cache.stats().budget_bytes == 100 << 10
