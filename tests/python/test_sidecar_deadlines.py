"""No call waits without a bound, or for another's work."""

import gc
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvtide
from kvtide.client._protocol import pb
from sidecar import PROGRAM, SHAPE, feed, filled, paused, rows, script, snapshot_of, until
from valkey import Valkey

FORKS = """
import os, sys
from sidecar import SHAPE, connect, feed
client = connect(sys.argv[1], transport=sys.argv[2])
cache = client.create(**SHAPE)
feed(cache, 10)
if (child := os.fork()) == 0:
    for attempt in (lambda: feed(cache, 1), cache.release, cache.fork, client.info):
        try:
            attempt()
        except ValueError as error:
            print(error, flush=True)
    client.close()
    sys.exit(0)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
feed(cache, 10)
print(cache.stats().tokens_seen)
"""


@pytest.mark.parametrize("transport", ["shared", "inline"])
def test_a_step_gives_up_on_a_stopped_server_and_stats_tells_what_ran(serve, transport):
    server = serve()
    cache, local = (
        server.connect(transport=transport, timeout=1).create(**SHAPE),
        kvtide.Cache(**SHAPE),
    )
    for one in (cache, local):
        feed(one, 5)
    with paused(server.process):
        with pytest.raises(ConnectionError, match=r"timeout of 1 s.*may have run.*stats"):
            cache.attend(0, *rows(3, seed=7))
        with pytest.raises(ConnectionError, match="the step did not run"):
            cache.attend(0, *rows(4, seed=8))
    if (seen := cache.stats().tokens_seen) != 5:
        local.attend(0, *rows(3, seed=7))
    np.testing.assert_array_equal(cache.attend(0, *rows(3)), local.attend(0, *rows(3)))
    assert cache.stats().tokens_seen == seen + 3


def test_a_call_of_an_earlier_round_is_refused(serve):
    client = serve().connect()
    cache = filled(client.create)
    late = pb.Handle()
    late.CopyFrom(cache._handle)
    cache._handle.round += 1
    cache.stats()
    with pytest.raises(ValueError, match="gone on to 1"):
        client._connection.call("Reset", late)
    cache._handle.round -= 1
    with pytest.raises(ValueError, match="gone on to 1"):
        feed(cache, 1)


def test_a_cache_is_collected_after_a_step_has_failed(serve):
    client = serve().connect()
    cache = filled(client.create)
    with pytest.raises(TypeError, match="float64"):
        cache.attend(0, *(x.astype(np.float64) for x in rows(1)), out=rows(1)[0])
    feed(cache, 1)
    del cache
    gc.collect()
    other = client.create(**SHAPE)
    assert list(client.sequences()) == [other._handle.sequence]


def test_a_park_that_was_given_up_does_not_replace_a_later_one(serve, tmp_path):
    slow, other = (serve("--store", tmp_path, "--metrics", "127.0.0.1:0") for _ in range(2))
    client = slow.connect(timeout=0.5)
    with paused(slow.process):
        with pytest.raises(ConnectionError):
            client.import_snapshot("name", snapshot_of(10))
        other.connect().import_snapshot("name", later := snapshot_of(20))
    assert slow.stop() == 0
    assert other.connect().export_snapshot("name") == later


@pytest.fixture
def busy(serve, tmp_path):
    """A server, and a function that keeps a cache's mutex held by a park that cannot end."""
    with Valkey(tmp_path) as valkey, ThreadPoolExecutor() as threads:
        server = serve("--store", valkey.url, "--metrics", "127.0.0.1:0")

        def hold(cache):
            valkey.call("CLIENT", "PAUSE", 60_000, "WRITE")
            parking = threads.submit(cache.park, "name", keep=True)
            until(lambda: "blocked_clients:1" in valkey.call("INFO", "clients"))
            return parking

        yield server, hold
        valkey.call("CLIENT", "UNPAUSE")


def test_status_and_metrics_do_not_wait_for_a_busy_sequence(busy, command):
    server, hold = busy
    cache = filled(server.connect().create)
    work = hold(cache)
    shown = json.loads(command("status", "--server", server.address, "--json")[1])
    assert shown["sequences"][0]["tokens_seen"] == 300
    assert server.metrics()["kvtide_sequences"] == 1
    assert not work.done()


def test_a_slow_step_outlasts_timeout_but_not_step_timeout(busy):
    server, hold = busy
    cache = filled(server.connect(timeout=1, step_timeout=2).create)
    hold(cache)
    with pytest.raises(ConnectionError, match="over step_timeout, 2 s"):
        feed(cache, 1)


def test_stalled_imports_are_cancelled_and_keep_no_other_out(serve, tmp_path):
    client, go_on = serve("--store", tmp_path, "--lease", "1s").connect(), threading.Event()

    def stalling():
        yield pb.SnapshotPiece(name="stalled", data=snapshot_of(10)[:50])
        go_on.wait()

    calls = [client._connection.stubs["ImportSnapshot"].future(stalling()) for _ in range(3)]
    until(lambda: len(list(tmp_path.iterdir())) == 3 or calls[0].done())
    client.import_snapshot("name", snapshot_of(10))
    assert {call.exception(30).code().name for call in calls} == {"CANCELLED"}
    go_on.set()
    until(lambda: len(list(tmp_path.iterdir())) == 1)


@pytest.mark.parametrize("transport", ["shared", "inline"])
def test_a_forked_child_harms_nothing_of_its_parents(serve, transport):
    with script(FORKS, serve().address, transport) as process:
        *refusals, status, tokens = process.communicate(timeout=60)[0].splitlines()
    assert ["inherited the client through fork()" in line for line in refusals] == [True] * 4
    assert (status, tokens) == ("0", "20")


def test_the_probe_tells_a_live_server_from_a_stale_socket(serve, tmp_path):
    (tmp_path / "tokens").write_text("a" * 16)
    server = serve("--token-file", tmp_path / "tokens")

    def probe(*more):
        line = [PROGRAM, "--probe", server.address, *more]
        environment = os.environ | {"KVTIDE_STORE": "ignored"}
        return subprocess.run(line, env=environment, timeout=30).returncode

    assert (probe(), probe("--memory", "1GiB")) == (0, 2)
    with paused(server.process):
        assert probe() == 1
    server.kill()
    assert ((server.folder / "s").is_socket(), probe()) == (True, 1)
    server.start()


@pytest.mark.parametrize("name", ["timeout", "step_timeout"])
def test_a_timeout_must_be_positive(serve, name):
    with pytest.raises(ValueError, match=f"^{name} is 0"):
        serve().connect(**{name: 0})
