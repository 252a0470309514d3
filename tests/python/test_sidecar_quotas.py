"""The server's limits, and each tenant's."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtide
from kvtide._core import policy_names
from kvtide.client._protocol import pb
from sidecar import SANITIZED, SHAPE, TOKENS, feed, refusal, snapshot_of, until


def names(client):
    return [snapshot.name for snapshot in client.snapshots()]


def put(client, name, kib, **options):
    time.sleep(0.02)  # A file's time is coarse.
    client.import_snapshot(name, snapshot_of(kib << 10), **options)


@pytest.fixture
def tenants(serve, tmp_path):
    """Gives a client for each token. The second token's line ends in `own`."""

    def start(*flags, own=""):
        (tmp_path / "tokens").write_text(f"{TOKENS[0]}\n{TOKENS[1]}{own}\n")
        server = serve("--token-file", tmp_path / "tokens", *flags)
        return server, *(server.connect(token=token) for token in TOKENS)

    return start


@pytest.mark.parametrize("policy", policy_names())
@pytest.mark.parametrize(("hot_dtype", "pinned"), [("f32", 0), ("f16", 400), ("f32", 400)])
def test_no_policy_holds_more_than_is_reserved(serve, tmp_path, policy, hot_dtype, pinned):
    client = serve("--store", tmp_path).connect()
    cache = client.create(**SHAPE | {"budget": "640KiB"}, policy=policy, hot_dtype=hot_dtype)
    chunk = 25 if policy == "fixed" else 100  # It never deletes.
    for step in range(60):
        feed(cache, chunk if step < 30 else 7, step)
        if pinned and step == 3:
            cache.pin(0, pinned)
        if step == 45:
            cache.park("name")
            cache = client.resume("name")
        assert cache.stats().used_bytes <= client.info()["reserved_bytes"]
    assert client.info()["reserved_bytes"] < 1.6 * max(cache.stats().used_bytes, 640 << 10)


def test_a_pin_that_the_server_has_no_room_for_changes_nothing(serve):
    client = serve("--memory", "800KiB").connect()
    cache = client.create(**SHAPE | {"budget": "640KiB"}, policy="evict")
    feed(cache, 500)
    before = client.info()["reserved_bytes"]
    with pytest.raises(kvtide.BudgetError, match="the server's memory"):
        cache.pin(0, 400)
    assert client.info()["reserved_bytes"] == before
    cache.pin(0, 8)
    assert client.info()["reserved_bytes"] > before
    cache.reset()
    assert client.info()["reserved_bytes"] == before


def test_a_tenant_at_its_quota_leaves_room_for_the_others(tenants, tmp_path):
    quota = "memory=250KiB,sessions=2,backing=1MiB"
    flags = ["--tenant-quota", quota, "--memory", "650KiB", "--backing", tmp_path]
    server, usual, large = tenants(*flags, own=" memory=1GiB sequences=5")
    held = [usual.create(**SHAPE) for _ in range(2)]
    with pytest.raises(kvtide.BudgetError, match="tenant's memory quota"):
        held[0].fork()
    with pytest.raises(kvtide.BudgetError, match="tenant's memory quota"):
        held[0].set_budget("200KiB")
    with pytest.raises(kvtide.BudgetError, match="tenant's backing quota"):
        large.create(**SHAPE, backing="disk", backing_limit="2MiB")
    held += [large.create(**SHAPE) for _ in range(4)]
    with pytest.raises(kvtide.BudgetError, match="the server's memory"):
        large.create(**SHAPE)
    held.pop(0).release()
    held.append(large.create(**SHAPE))
    with pytest.raises(kvtide.BudgetError, match="quota of sequences"):
        large.create(**SHAPE)
    server.connect(token=TOKENS[0])
    with pytest.raises(kvtide.BudgetError, match="quota of sessions"):
        server.connect(token=TOKENS[0])


@pytest.mark.parametrize(
    "typed", ["\tMemory = 150 KiB; Sessions=3", " sessions=3, memory=150kib,", "  memory=153600\r"]
)
def test_a_quota_may_be_typed_in_many_ways(tenants, typed):
    client = tenants(own=typed)[2]
    with pytest.raises(kvtide.BudgetError, match="of the 153600"):
        client.create(**SHAPE | {"budget": "1MiB"})


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("1GiB", "must be like memory=1GiB"),
        ("ram=1GiB", "must be like memory=1GiB"),
        ("memory=1GiB,memory=2GiB", "at most once"),
        ("memory=1,5GiB", "must be like memory=1GiB"),
        ("memory=lots", 'memory is "lots"'),
        ("sessions=-1", "a whole number"),
    ],
)
def test_a_bad_quota_names_its_cause(tmp_path, typed, cause):
    assert cause in refusal(tmp_path, "--tenant-quota", typed)
    (tmp_path / "tokens").write_text(f"{TOKENS[0]} {typed}")
    told = refusal(tmp_path, "--token-file", "tokens")
    assert (cause in told, "line 1" in told, TOKENS[0] in told) == (True, True, False)


def test_expendable_snapshots_give_way_oldest_first_and_no_other_does(store, serve):
    flags = ["--store", store, "--store-size", "450KiB", "--metrics", "127.0.0.1:0"]
    first, client = serve(*flags).connect(), (server := serve(*flags)).connect()
    put(first, "kept", 100)
    for name in ("z", "y", "x"):
        put(first, name, 100, expendable=True)
    put(client, "w", 100, expendable=True)
    assert names(client) == ["kept", "w", "x", "y"]
    put(client, "y", 100)
    with pytest.raises(kvtide.BudgetError, match="of at most 460800"):
        put(client, "too large", 300, expendable=True)
    with pytest.raises(kvtide.SnapshotError):
        client.import_snapshot("damaged", snapshot_of(200 << 10)[:-1])
    assert [s.name for s in client.snapshots() if s.expendable] == ["w", "x"]
    put(client, "large", 200)
    assert names(client) == ["kept", "large", "y"]
    assert server.metrics()["kvtide_evictions_total"] == 3
    until(lambda: server.metrics()["kvtide_snapshots"] == 3)
    assert server.metrics()["kvtide_store_bytes"] == sum(s.bytes for s in client.snapshots())


def test_a_tenant_at_its_store_quota_gives_up_only_its_own(store, tenants):
    _, one, two = tenants("--store", store, "--tenant-quota", "store=250KiB")
    put(two, "other's", 100, expendable=True)
    for name in "abc":
        put(one, name, 100, expendable=name == "a")
    with pytest.raises(kvtide.BudgetError, match="the tenant holds"):
        put(one, "d", 100)
    assert (names(one), names(two)) == (["b", "c"], ["other's"])


def test_unfinished_imports_take_nothing_from_another_tenant(store, tenants):
    _, one, two = tenants("--store", store, "--store-size", "10MiB")
    put(two, "old", 4096, expendable=True)
    large, sent, go_on = snapshot_of(20 << 20), threading.Semaphore(0), threading.Event()

    def stalling():
        for at in range(0, 9 << 20, 1 << 20):
            yield pb.SnapshotPiece(name="stalled", data=large[at : at + (1 << 20)])
        sent.release()
        go_on.wait()

    link = one._connection
    calls = [link.stubs["ImportSnapshot"].future(stalling(), 60, link.metadata) for _ in range(5)]
    for _ in range(3):
        assert sent.acquire(timeout=30)
    put(two, "new", 4096)
    assert (names(two), [call.done() for call in calls]) == (["new", "old"], [False] * 5)
    go_on.set()


def test_expendable_imports_at_once_all_succeed_within_the_cap(store, serve):
    client = serve("--store", store, "--store-size", "10MiB").connect()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: put(client, name, 6000, expendable=True), "abcdefgh"))
    assert len(names(client)) <= 1


def test_imports_at_once_do_not_pass_the_cap(store, serve):
    client = serve("--store", store, "--store-size", "10MiB").connect()
    snapshot = snapshot_of(4 << 20)
    with ThreadPoolExecutor(8) as threads:
        calls = [threads.submit(client.import_snapshot, name, snapshot) for name in "abcdefgh"]
    assert 1 <= len(names(client)) == sum(call.exception() is None for call in calls) <= 2


@pytest.mark.skipif(SANITIZED, reason="a sanitizer takes memory of its own")
def test_snapshots_in_transit_take_little_memory(store, serve):
    server = serve("--store", store, "--memory", "1MiB")
    client, snapshot = server.connect(), snapshot_of(40 << 20)

    def there_and_back(name):
        client.import_snapshot(name, snapshot)
        return client.export_snapshot(name) == snapshot

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(there_and_back, "abcdefgh"))
    assert server.peak_bytes() < (1 + 64) << 20


def test_every_counter_starts_at_zero(serve):
    metrics = serve("--metrics", "0.0.0.0:0", "--public-metrics").metrics()
    counters = {
        name: value
        for name, value in metrics.items()
        if name.startswith("kvtide_") and "_total" in name
    }
    assert set(counters.values()) == {0}
    assert {
        'kvtide_moves_total{kind="recall"}',
        'kvtide_refusals_total{code="RESOURCE_EXHAUSTED"}',
        'kvtide_rescues_total{outcome="dropped"}',
        'kvtide_rescues_total{outcome="parked"}',
        "kvtide_evictions_total",
    } <= set(counters)
