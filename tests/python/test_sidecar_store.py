"""Parking, in a directory and in Valkey."""

import contextlib
import itertools
import random
import resource
import tarfile
import threading

import pytest

import kvtide
from helpers import TESTDATA, contents
from kvtide.client import NotFoundError
from kvtide.client._protocol import pb
from sidecar import SANITIZED, SHAPE, TOKENS, feed, filled, snapshot_of, until
from valkey import Valkey


def checksummed(body):
    crc = 0xFFFFFFFF
    for byte in body:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return body + (crc ^ 0xFFFFFFFF).to_bytes(4, "little")


@pytest.mark.skipif(SANITIZED, reason="it is slow there")
def test_a_note_that_could_not_be_resumed_is_not_imported(serve, tmp_path):
    snapshot = kvtide.Cache(**SHAPE).to_bytes(note=bytes((224 << 20) + 1))
    with pytest.raises(ValueError, match="the size of note is 234881025"):
        serve("--store", tmp_path).connect().import_snapshot("name", snapshot)
    assert not list(tmp_path.iterdir())


def test_any_replica_resumes_under_any_name(store, serve, tmp_path):
    first, second = (serve("--store", store).connect() for _ in range(2))
    names = sorted(["../x", "/etc", "a*", ".", "naïve 窓", "\0\n", "x" * 100])
    for name in names:
        filled(first.create).park(name, note=name.encode())
    assert first.sequences() == {}
    assert [snapshot.name for snapshot in second.snapshots()] == names
    assert not (tmp_path / "x").exists()
    for name in names:
        cache = second.resume(name, model_id="one")
        assert (cache.note, contents(cache)) == (name.encode(), contents(filled(kvtide.Cache)))
        second.delete(name)
        with pytest.raises(NotFoundError, match="no snapshot named"):
            first.resume(name)
    for name in ("", "x" * 101):
        with pytest.raises(ValueError, match="from 1 to 100"):
            cache.park(name)
    cache.release()


def test_an_engine_parks_its_own_pages(store, serve):
    client = serve("--store", store).connect()
    local = kvtide.Cache(**SHAPE | {"budget": "4MiB"}, model_id="one")
    feed(local, 3000)
    snapshot = local.to_bytes()
    client.import_snapshot("mine", snapshot)
    assert client.export_snapshot("mine") == snapshot
    with pytest.raises(ValueError, match='"one", not "two"'):
        client.resume("mine", model_id="two")
    with pytest.raises(ValueError, match="in shape"):
        client.resume("mine", layers=[kvtide.Layer(4, 2, 64)] * 2)
    for damaged in (snapshot[:-1], b"", checksummed(snapshot[:20])):
        with pytest.raises(kvtide.SnapshotError):
            client.import_snapshot("mine", damaged)
    assert contents(client.resume("mine")) == contents(local)
    client.close()


def test_snapshots_expire_and_the_cap_refuses(store, serve):
    client = serve("--store", store, "--ttl", "3s", "--store-size", "150KiB").connect()
    cache = filled(client.create)
    for _ in range(2):
        cache.park("first", keep=True)
    with pytest.raises(kvtide.BudgetError, match="of at most 153600"):
        cache.park("second")
    until(lambda: not client.snapshots())
    with pytest.raises(NotFoundError):
        client.resume("first")
    cache.park("second")


def test_a_corrupt_snapshot_harms_nothing_else(serve, tmp_path):
    client = serve("--store", tmp_path).connect()
    filled(client.create).park("bad")
    (path,) = tmp_path.iterdir()
    filled(client.create).park("good")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(kvtide.SnapshotError, match="checksum"):
        client.resume("bad")
    assert client.info()["reserved_bytes"] == 0
    assert client.resume("good").stats().tokens_seen == 300


def test_a_full_disk_fails_the_park_and_leaves_the_sequence_live(serve, tmp_path):
    server = serve("--store", tmp_path)
    cache = filled(server.connect().create, 10)
    cache.park("name", keep=True)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    feed(cache, 290)
    with pytest.raises(kvtide.BudgetError, match="cannot write"):
        cache.park("name")
    assert cache.stats().tokens_seen == 300
    assert server.connect().resume("name").stats().tokens_seen == 10
    assert len(list(tmp_path.iterdir())) == 1


def test_expired_files_are_deleted_unasked(serve, tmp_path):
    filled(serve("--store", tmp_path, "--ttl", "300ms").connect().create).park("name")
    until(lambda: not list(tmp_path.iterdir()))


def test_a_snapshot_that_is_replaced_during_its_export_comes_whole(store, serve):
    client, old = serve("--store", store).connect(), snapshot_of(30 << 20)
    client.import_snapshot("name", old)
    pieces = client._connection.call("ExportSnapshot", pb.SnapshotName(name="name"))
    first = next(pieces)
    client.import_snapshot("name", snapshot_of(10))
    assert b"".join(piece.data for piece in [first, *pieces]) == old
    assert client.export_snapshot("name") == snapshot_of(10)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["directory", "valkey"])
def test_a_frozen_store_opens_whole(serve, tmp_path, kind, version):
    (tmp_path / "tokens").write_text(TOKENS[0])
    with tarfile.open(TESTDATA / f"store-v{version}.tar.xz") as sample:
        # Debian 12's Python has no `filter` argument, and later ones warn without a filter.
        sample.extraction_filter = lambda member, _: member
        sample.extractall(tmp_path)
    for path in (tmp_path / "directory").iterdir():
        path.touch()
    with Valkey(tmp_path) as valkey:
        store = valkey.url if kind == "valkey" else tmp_path / kind
        anyone = serve("--store", store).connect()
        tenant = serve("--store", store, "--token-file", tmp_path / "tokens").connect(
            token=TOKENS[0]
        )
        for client, name, expendable in (
            (anyone, "naïve/窓", False),
            (tenant, "talk", version > 1),
        ):
            assert [(s.name, s.expendable) for s in client.snapshots()] == [(name, expendable)]
            snapshot = (TESTDATA / "snapshot-v2-adaptive.kvtide").read_bytes()
            assert client.export_snapshot(name) == snapshot
            cache = client.resume(name)
            assert (
                cache.stats().tokens_seen == kvtide.Cache.from_bytes(snapshot).stats().tokens_seen
            )
            cache.park(name, note=b"again")
            assert client.resume(name).note == b"again"
            client.delete(name)
            assert client.snapshots() == []


@pytest.mark.long
def test_kills_while_parking_lose_nothing_acknowledged(serve, tmp_path):
    server, chance = serve("--store", tmp_path), random.Random(0)
    seed = kvtide.Cache(**SHAPE | {"budget": "2MiB"})
    feed(seed, 1500)
    server.connect().import_snapshot("name", seed.to_bytes(note=b"0"))
    acknowledged = attempted = 0
    for _ in range(20 if SANITIZED else 200):
        client = server.connect(transport="inline")
        assert [snapshot.name for snapshot in client.snapshots()] == ["name"]
        cache = client.resume("name")
        assert int(cache.note) in (acknowledged, attempted)
        acknowledged = int(cache.note)
        killer = threading.Timer(chance.uniform(0, 0.04), server.kill)
        killer.start()
        with contextlib.suppress(ConnectionError):
            for attempted in itertools.count(acknowledged + 1):
                cache.park("name", note=b"%d" % attempted, keep=True)
                acknowledged = attempted
        killer.join()
        client.close()
        server.start()
    assert acknowledged > 0
    assert contents(server.connect().resume("name")) == contents(seed)
