"""What the sidecar serves, to whom, and what it refuses."""

import copy
import fcntl
import json
import os
import resource
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import kvtide
from helpers import TESTDATA, contents
from kvtide.client import NotFoundError, connect
from kvtide.client._protocol import pb
from sidecar import PROGRAM, SHAPE, TOKENS, feed, refusal, rows, script, self_signed


def entry(cache, step, count=1, seed=0):
    """One entry of a step request, with its tensors inline."""
    arrays = dict(zip(("queries", "keys", "values"), rows(count, seed), strict=True))
    tensors = {
        name: pb.Tensor(dtype="f32", tokens=count, heads=x.shape[1], dim=32, data=x.tobytes())
        for name, x in arrays.items()
    }
    output = pb.Tensor(dtype="f32", tokens=count, heads=4, dim=32)
    return pb.StepRequest.Entry(
        sequence=cache._handle.sequence, step=step, output=output, **tensors
    )


def step(client, *entries, layer=0):
    """Sends one request on a stream of its own."""
    request = pb.StepRequest(session=client._connection.session, layer=layer, entries=entries)
    with client._connection.translating():
        (response,) = client._connection.call("Step", iter([request]))
    return response.results


@pytest.mark.parametrize("transport", ["shared", "inline"])
def test_a_remote_cache_gives_the_bits_of_a_local_one(serve, transport):
    client = serve().connect(transport=transport)
    stories = []
    for cache in (client.create(**SHAPE), kvtide.Cache(**SHAPE)):
        cache.pin(40, 50)
        outputs = [feed(cache, count, count) for count in (300, 1, 0, 7)]
        twin = copy.deepcopy(cache)
        cache.reset()
        twin.truncate(305)
        halves = [torch.from_numpy(x).bfloat16() for x in rows(2)]
        outputs.append(twin.attend(0, *halves).float().numpy())
        stats = dict(twin.stats(), scratch_bytes=0)
        stories.append(([x.tobytes() for x in outputs], contents(twin), stats))
    assert stories[0] == stories[1]


def test_budgets_are_reserved_and_come_back(serve):
    client = serve("--memory", "250KiB").connect()
    first = client.create(**SHAPE)
    second = first.fork()
    with pytest.raises(kvtide.BudgetError, match=r"needs 102400 .* 204800 of the 256000"):
        first.fork()
    second.release()
    with pytest.raises(NotFoundError):
        feed(second, 1)
    for _ in range(5):
        first = first.fork()  # The last one is collected.
    assert len(client.sequences()) <= 2


def test_every_field_of_a_step_is_checked(serve):
    client = serve().connect()
    cache, other = client.create(**SHAPE), client.create(**SHAPE)
    faults = [
        ("queries", {"dtype": "f64"}, "queries.dtype"),
        ("keys", {"tokens": -1}, "impossible shape"),
        ("keys", {"tokens": 2**62}, "impossible shape"),
        ("keys", {"heads": 4, "dim": 16}, "keys has shape [1, 4, 16]"),
        ("values", {"data": b"x"}, "values.data has 1 bytes"),
        ("values", {"data": np.full(64, np.nan, "f4").tobytes()}, "NaN"),
        ("values", {"offset": 2**64 - 4}, "within the session's"),
        ("queries", {"offset": 2}, "multiple of 4"),
        ("output", {"offset": (4 << 20) - 4}, "within the session's"),
        ("output", {"tokens": 2**22, "dim": 2**16}, "send fewer tokens"),
        ("output", {"dim": 1}, "output has shape"),
    ]
    for number, (name, changes, cause) in enumerate(faults, 1):
        bad = entry(cache, 1)
        for field, value in changes.items():
            setattr(getattr(bad, name), field, value)
        refused, served = step(client, bad, entry(other, number))
        assert (cause in refused.message, served.code) == (True, 0), refused.message
    assert "layer is 2" in step(client, entry(cache, 1), layer=2)[0].message
    assert "last was 0" in step(client, entry(cache, 2))[0].message
    assert cache.stats().tokens_seen == 0
    assert "twice" in step(client, entry(cache, 1), entry(cache, 1))[1].message
    with pytest.raises(ValueError, match="the limit is 1024"):
        step(client, *[entry(cache, 2)] * 1025)


def test_bad_options_and_limits_are_named(serve):
    server = serve()
    client = server.connect()
    for changes, cause in [
        ({"policy": "x" * 60000}, "unknown policy"),
        ({"budget": 10}, "need a minimum"),
        ({"layers": 1024, "query_heads": 1024, "kv_heads": 1024}, "the limit is 16384"),
    ]:
        with pytest.raises(ValueError, match=cause):
            client.create(**SHAPE | changes)
    with pytest.raises(ValueError, match="no store"):
        client.create(**SHAPE).park("name")
    with pytest.raises(kvtide.BudgetError, match="256 of the 256"):
        for _ in range(256):
            client._connection.call("OpenSession", pb.Nothing())
    with pytest.raises(ConnectionError):
        connect(server.address + "-missing")


@pytest.mark.parametrize("transport", ["shared", "inline"])
def test_a_64_mib_append_works_with_default_settings(serve, transport):
    options = SHAPE | {"sliding_window": 2}
    remote, local = serve().connect(transport=transport).create(**options), kvtide.Cache(**options)
    arrays = rows(1 << 16)
    assert sum(array.nbytes for array in arrays) == 64 << 20
    np.testing.assert_array_equal(remote.attend(0, *arrays), local.attend(0, *arrays))


def test_a_step_retried_after_a_lost_reply_applies_once(serve):
    client = serve().connect()
    cache = client.create(**SHAPE | {"sliding_window": 2})
    first, again = (step(client, entry(cache, 1, 1 << 16))[0] for _ in range(2))
    assert (again.code, len(again.output)) == (0, 32 << 20)
    assert again.output == first.output
    assert cache.stats().tokens_seen == 1 << 16


@pytest.mark.parametrize("transport", ["shared", "inline"])
def test_the_client_retries_on_a_new_stream(serve, transport):
    client = serve().connect(transport=transport)
    cache, local = client.create(**SHAPE), kvtide.Cache(**SHAPE)
    np.testing.assert_array_equal(feed(cache, 5), feed(local, 5))

    class Lost(grpc.RpcError):
        def code(self):
            return grpc.StatusCode.UNAVAILABLE

    class LosesTheReply:
        stream = client._session.steps._stream
        close, cancel = stream.close, stream.cancel

        def exchange(self, request):
            self.stream.exchange(request)
            raise Lost

    client._session.steps._stream = LosesTheReply()
    np.testing.assert_array_equal(feed(cache, 3), feed(local, 3))
    assert cache.stats().tokens_seen == 8


def test_a_step_socket_takes_pieces_and_refuses_what_is_no_request(serve):
    server = serve()
    client = server.connect()
    link, cache = client._connection, client.create(**SHAPE)

    def converse(*pieces, kind=socket.SOCK_STREAM):
        ours, theirs = socket.socketpair(type=kind)
        with ours, ThreadPoolExecutor() as pool:
            with theirs:
                call = pool.submit(link.call, "StepOverSocket", link.post(theirs.fileno()))
            for piece in pieces:
                ours.sendall(piece)
            ours.shutdown(socket.SHUT_WR)
            call.result()
            return ours.recv(1 << 16)

    before = server.holdings()
    body = pb.StepRequest(session=link.session, entries=[entry(cache, 1)]).SerializeToString()
    size = len(body).to_bytes(4, "little")
    (result,) = pb.StepResponse.FromString(
        converse(size[:1], size[1:] + body[:9], body[9:])[4:]
    ).results
    assert result.output == kvtide.Cache(**SHAPE).attend(0, *rows(1)).tobytes()
    assert converse(size + body[:-1]) == b""
    for piece, cause in [(b"\xff" * 4, "limit is 1048576"), (b"\1\0\0\0\xff", "not a StepRequest")]:
        with pytest.raises(ValueError, match=cause):
            converse(piece)
    with pytest.raises(ValueError, match="Unix stream socket"):
        converse(kind=socket.SOCK_DGRAM)
    assert (cache.stats().tokens_seen, server.holdings()) == (1, before)


def test_shared_memory_must_be_sealed_and_allocated(serve):
    server = serve()
    client = server.connect()

    def attach(file):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.connect(f"{server.folder}/s.fd")
            socket.send_fds(sender, [b"t" * 16], [file, file, file])
        request = pb.Ticket(session=client._connection.session, ticket=b"t" * 16)
        client._connection.call("AttachMemory", request)

    before = server.holdings()
    with os.fdopen(os.memfd_create("test", os.MFD_ALLOW_SEALING), "wb") as file:
        file.truncate(1 << 16)
        with pytest.raises(ValueError, match="F_SEAL_SHRINK"):
            attach(file.fileno())
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        with pytest.raises(ValueError, match=r"65536 bytes .* must be allocated"):
            attach(file.fileno())
        os.posix_fallocate(file.fileno(), 0, 1 << 16)
        attach(file.fileno())
        with pytest.raises(PermissionError):
            file.truncate(0)
    assert server.holdings() == before


def test_shared_memory_that_cannot_be_had_fails_at_set_up(serve):
    source = f"""
import resource, sys, kvtide.client
resource.setrlimit({resource.RLIMIT_FSIZE}, (1 << 20, 1 << 20))
try:
    kvtide.client.connect(sys.argv[1])
except MemoryError as error:
    print(error, flush=True)
"""
    with script(source, serve().address) as process:
        assert "cannot get 4194304 bytes of shared memory" in process.stdout.readline()


def test_a_client_that_scribbles_during_steps_harms_nobody(serve):
    server = serve()
    client, done = server.connect(), threading.Event()
    cache = client.create(**SHAPE | {"policy": "qevict"})

    def scribble():
        while not done.wait(0.0002):
            client._session.steps._region[100_000:101_000] = b"\xff" * 1000

    with ThreadPoolExecutor() as pool:
        pool.submit(scribble)
        for seed in range(60):
            try:
                feed(cache, 150, seed)
            except ValueError as error:
                assert "NaN" in str(error)
        done.set()
    assert np.isfinite(feed(server.connect().create(**SHAPE), 9)).all()


def test_threads_that_share_a_server_and_a_client_get_their_own_bits(serve, tmp_path):
    server = serve("--store", tmp_path, "--metrics", "127.0.0.1:0")
    clients = [server.connect(), server.connect(transport="inline")]

    def play(n):
        client = clients[n % 2]
        remote, local = client.create(**SHAPE), kvtide.Cache(**SHAPE)
        for turn in range(6):
            np.testing.assert_array_equal(feed(remote, 40, n + turn), feed(local, 40, n + turn))
            remote.fork().park(str(n))
            remote = client.resume(str(n))
            assert client.sequences() and server.metrics()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(play, range(6)))


def test_tenants_see_only_their_own(serve, tmp_path):
    tokens = [TOKENS[0] + "ab", TOKENS[0] + "a"]
    (tmp_path / "tokens").write_text("\ufeff# Two tenants.\r\n" + "\r\n".join(tokens))
    server = serve("--token-file", tmp_path / "tokens", "--store", tmp_path / "store")
    for token in (None, TOKENS[0]):
        with pytest.raises(PermissionError, match="bearer token"):
            server.connect(token=token)
    one, two = (server.connect(token=token) for token in tokens)
    cache = one.create(**SHAPE)
    cache.park("c", keep=True)
    assert (two.snapshots(), two.sequences()) == ([], {})
    own_session = pb.Handle(session=two._connection.session, sequence=cache._handle.sequence)
    for attempt in (
        lambda: two.resume("c"),
        lambda: two.resume("bc"),
        lambda: two.delete("c"),
        lambda: two.export_snapshot("c"),
        lambda: two._connection.call("GetSequence", cache._handle),
        lambda: two._connection.call("Release", own_session),
    ):
        with pytest.raises(NotFoundError):
            attempt()
    assert step(two, entry(cache, 1))[0].code == grpc.StatusCode.NOT_FOUND.value[0]
    assert [snapshot.name for snapshot in one.snapshots()] == ["c"]


def test_tcp_with_tls_and_tokens(serve, tmp_path):
    (certificate, key), tokens = self_signed(tmp_path), tmp_path / "tokens"
    tokens.write_text(TOKENS[0])
    flags = ["--tls-cert", certificate, "--tls-key", key, "--token-file", tokens]
    server = serve("--listen", "127.0.0.1:0", *flags)
    cache = server.connect(server.tcp_address(), token=TOKENS[0], ca_file=certificate).create(
        **SHAPE
    )
    np.testing.assert_array_equal(feed(cache, 9), feed(kvtide.Cache(**SHAPE), 9))
    with pytest.raises(ConnectionError):
        server.connect(server.tcp_address(), token=TOKENS[0])
    with pytest.raises(ValueError, match="takes inline"):
        server.connect(server.tcp_address(), transport="shared")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "needs --tls-cert, --tls-key and --token-file"),
        (["--listen", "[::]:0", "--token-file", "file"], "beyond loopback"),
        (["--metrics", "0.0.0.0:0"], "must be like 127.0.0.1"),
        (["--listen", "nowhere"], "neither unix:PATH nor HOST:PORT"),
        (["--listen", "unix:file"], "not a socket"),
        (["--listen", "unix:s"], "another server is there"),
        (["--memory", "lots"], '--memory is "lots"'),
        (["--lease", "5"], "a time like 30s"),
        (["--token-file", "file"], "line 1 must be a token"),
        (["--store", "file/x"], "has failed"),
        (["--store", "s3://bucket"], "must be a folder, or valkey://"),
        (["--store", "folder", "--store-may-evict"], "are for Valkey"),
        (["--public-metrics"], "requires --metrics"),
    ],
)
def test_a_bad_start_names_its_cause(serve, flags, cause):
    folder = serve().folder
    (folder / "file").write_text("short")
    assert cause in refusal(folder, *flags)
    assert (folder / "file").read_text() == "short"


def test_the_default_is_a_socket_for_its_owner_alone(tmp_path_factory, monkeypatch, command):
    folder = tmp_path_factory.mktemp("r")
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(folder))
    with subprocess.Popen([PROGRAM], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert f"listening on unix:{folder}/kvtide.sock" in process.stderr.readline()
            assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in folder.iterdir()} == {0}
            assert "has reserved 0 B of 1 GiB" in command("status")[1]
        finally:
            process.terminate()
    assert command("status")[0] == 2


def test_health_reflection_metrics_status_and_adjudication(serve, tmp_path, command):
    server = serve("--metrics", "127.0.0.1:0", "--store", tmp_path)
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service="kvtide.v1.Sidecar")
        status = health_pb2_grpc.HealthStub(channel).Check(request).status
        assert status == health_pb2.HealthCheckResponse.SERVING
        described = ProtoReflectionDescriptorDatabase(channel)
        assert "kvtide.v1.Sidecar" in described.get_services()
        for service in ("kvtide.v1.Sidecar", "grpc.health.v1.Health"):
            assert described.FindFileContainingSymbol(service).service
    client = server.connect()
    cache = client.create(**SHAPE)
    feed(cache, 400)
    cache.park("\x1b[2J", keep=True)
    with pytest.raises(ValueError):
        cache.set_budget(1)
    stats, metrics = cache.stats(), server.metrics()
    assert metrics['kvtide_bytes{tier="warm"}'] == stats.warm_bytes > 0
    assert metrics['kvtide_moves_total{kind="demotion"}'] == stats.demotions
    assert metrics['kvtide_refusals_total{code="OUT_OF_RANGE"}'] == 1
    assert metrics["kvtide_step_seconds_count"] == 2
    shown = json.loads(command("status", "--server", server.address, "--json")[1])
    assert shown["sequences"][0]["tokens_seen"] == 400
    assert "\x1b" not in command("status", "--server", server.address)[1]
    fixture = (TESTDATA / "contract" / "evaluated.json").read_text()
    result = client._connection.call("Adjudicate", pb.AdjudicateRequest(json=fixture))
    assert result.reason == "QEVICT_EVALUATED"
