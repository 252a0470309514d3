"""What is particular to Valkey as a store."""

import signal

import pytest

import kvtide
from helpers import TESTDATA
from kvtide.client import NotFoundError
from kvtide.client._protocol import pb
from sidecar import feed, filled, refusal, self_signed, snapshot_of, until
from valkey import Valkey, free_port


@pytest.fixture
def valkey(tmp_path):
    with Valkey(tmp_path) as running:
        yield running


def test_an_evicting_valkey_is_refused_unless_accepted(serve, tmp_path):
    with Valkey(tmp_path, "--maxmemory-policy", "volatile-lru") as valkey:
        assert "--store-may-evict" in refusal(tmp_path, "--store", valkey.url)
        client = serve("--store", valkey.url, "--store-may-evict").connect()
        filled(client.create).park("name")
        valkey.call("DEL", *valkey.call("KEYS", "kvtide:pieces:*"))
        with pytest.raises(NotFoundError):
            client.resume("name")


@pytest.mark.parametrize("has_slots", [False, True])
def test_a_cluster_is_refused_at_start(tmp_path, has_slots):
    with Valkey(tmp_path, "--cluster-enabled", "yes", "--cluster-port", free_port()) as node:
        if has_slots:
            node.call("CLUSTER", "ADDSLOTSRANGE", 0, 16383, database=0)
        for url in (node.url, node.url.removesuffix("/2")):
            assert "it is a cluster" in refusal(tmp_path, "--store", url)


def test_a_replica_is_refused_at_start(tmp_path, valkey):
    (tmp_path / "replica").mkdir()
    with Valkey(tmp_path / "replica", "--replicaof", "127.0.0.1", valkey.port) as replica:
        assert "READONLY" in refusal(tmp_path, "--store", replica.url)


def test_a_park_looks_at_no_other_key(serve, valkey):
    cache = filled(serve("--store", valkey.url).connect().create)
    scans = valkey.calls_of("scan")
    for name in "abca":
        cache.park(name, keep=True)
    assert valkey.calls_of("scan") == scans > 0
    assert len(valkey.call("KEYS", "kvtide:pieces:*")) == 3


def test_the_last_reader_removes_pieces_that_were_replaced(serve, valkey):
    client = serve("--store", valkey.url).connect()
    client.import_snapshot("name", snapshot_of(30 << 20))
    pieces = client._connection.call("ExportSnapshot", pb.SnapshotName(name="name"))
    next(pieces)
    client.delete("name")
    assert len(list(pieces)) == 30
    assert valkey.call("KEYS", "*") == ["kvtide:changes"]


def test_the_documented_acl_is_enough_and_its_secrets_are_decoded(serve, tmp_path, valkey):
    page = (TESTDATA.parent / "docs" / "stores.md").read_text()
    rules = page.partition("ACL SETUSER kvtide on >PASSWORD")[2].partition("\n\n")[0].split()
    assert valkey.call("ACL", "SETUSER", "a:b", "on", ">p@ss/%41%", *rules) == ["OK"]
    url = f"valkey://a%3ab:p%40ss%2F%2541%@127.0.0.1:{valkey.port}/1"
    client, snapshot = serve("--store", url).connect(), snapshot_of(3 << 20)
    for _ in range(2):
        client.import_snapshot("name", snapshot)
    assert client.export_snapshot("name") == snapshot
    assert len(client.snapshots()) == 1
    client.delete("name")
    assert valkey.call("ACL", "LOG") == []
    assert "WRONGPASS" in refusal(tmp_path, "--store", url.replace("%40", "%41"))
    valkey.call("ACL", "SETUSER", "a:b", "-info")
    assert "refuses INFO" in refusal(tmp_path, "--store", url)


def test_tls_checks_both_ends(serve, tmp_path):
    (certificate, key), port = self_signed(tmp_path), free_port()
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with Valkey(tmp_path, *flags, "--tls-ca-cert-file", certificate) as valkey:
        url = valkey.url.replace("valkey:", "valkeys:").replace(str(valkey.port), str(port))
        trust, own = ["--store-ca-file", certificate], ["--store-cert", certificate]
        own += ["--store-key", key]
        client, snapshot = serve("--store", url, *trust, *own).connect(), snapshot_of(3 << 20)
        client.import_snapshot("name", snapshot)
        assert client.export_snapshot("name") == snapshot
        assert "not trusted" in refusal(tmp_path, "--store", url, *own)
        other_name = url.replace("127.0.0.1", "localhost")
        assert "ostname mismatch" in refusal(tmp_path, "--store", other_name, *trust, *own)
        assert "has failed" in refusal(tmp_path, "--store", url, *trust)
        assert "valkeys://" in refusal(tmp_path, "--store", valkey.url, *trust)
        assert "cannot use" in refusal(tmp_path, "--store", url, "--store-ca-file", key)


def test_a_full_valkey_refuses_a_park_and_still_resumes_and_deletes(serve, valkey):
    client = serve("--store", valkey.url).connect()
    cache = filled(client.create)
    cache.park("old", note=bytes(3 << 20), keep=True)
    other = serve("--store", valkey.url, "--metrics", "127.0.0.1:0")
    valkey.call("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(kvtide.BudgetError, match="maxmemory"):
        cache.park("new")
    assert len(client.resume("old").note) == 3 << 20
    client.delete("old")
    assert valkey.call("KEYS", "*") == ["kvtide:changes"]
    valkey.call("CONFIG", "SET", "maxmemory", 0)
    until(lambda: other.metrics()["kvtide_snapshots"] == 0)


def test_a_dead_or_silent_valkey_fails_the_park_until_it_is_back(serve, valkey):
    server = serve("--store", valkey.url, "--metrics", "127.0.0.1:0")
    cache = filled(server.connect().create)
    valkey.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ConnectionError, match=r"silent for 5 s|slow to answer"):
        cache.park("name")
    valkey.kill()
    with pytest.raises(ConnectionError, match="Valkey at") as failure:
        cache.park("name")
    assert "word" not in str(failure.value)
    until(lambda: server.metrics()["kvtide_store_up"] == 0)
    valkey.start()
    feed(cache, 1)
    cache.park("name")
    assert server.connect().resume("name").stats().tokens_seen == 301


def test_a_valkey_that_has_lost_its_keys_has_room_again(serve, valkey):
    client = serve("--store", valkey.url, "--store-size", "150KiB").connect()
    cache = filled(client.create)
    cache.park("first", keep=True)
    valkey.call("FLUSHALL")
    cache.park("second")
    assert [snapshot.name for snapshot in client.snapshots()] == ["second"]


def test_a_whole_string_of_the_first_release_is_read_in_pieces(serve, valkey):
    snapshot = snapshot_of(5 << 20)
    valkey.call("SET", f"kvtide:snapshot:{'0' * 16}-{b'old'.hex()}", data=snapshot)
    client = serve("--store", valkey.url).connect()
    assert client.export_snapshot("old") == snapshot
    assert valkey.calls_of("get") == 0
