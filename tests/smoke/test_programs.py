"""The installed kvtide-replay and kvtide-server, with the Python client."""

import json
import subprocess
import sys
import tempfile

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import kvtide
from manual import ROOT
from sidecar import SHAPE, Server, feed


def command(*arguments):
    return subprocess.check_output([sys.executable, "-m", "kvtide", *arguments], text=True)


def test_a_replay_gives_a_verdict_that_is_upheld(tmp_path):
    trace, request = ROOT / "testdata" / "trace-v1.safetensors", tmp_path / "request.json"
    assert "Verdict: " in command("replay", trace, "--budget", "20%", "--emit-contract", request)
    assert json.loads(command("adjudicate", request))["outcome"] == "supported"


@pytest.fixture
def server(tmp_path):
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        server = Server(folder, "--store", tmp_path, "--metrics", "127.0.0.1:0")
        yield server
        server.finish()


@pytest.mark.parametrize("transport", [{}, {"transport": "inline"}], ids=["shared", "inline"])
def test_a_parked_sequence_goes_on_under_the_next_server(server, transport):
    local = kvtide.Cache(**SHAPE)
    with server.connect(**transport) as client:
        remote = client.create(**SHAPE)
        np.testing.assert_array_equal(feed(remote, 400), feed(local, 400))
        assert server.metrics()["kvtide_sequences"] == 1
        remote.park("talk")
    assert server.stop() == 0, server.log
    server.start()
    remote = server.connect(**transport).resume("talk")
    np.testing.assert_array_equal(feed(remote, 5, seed=9), feed(local, 5, seed=9))


def test_the_server_is_healthy_and_describes_itself(server):
    with grpc.insecure_channel(server.address) as channel:
        request = health_pb2.HealthCheckRequest(service="kvtide.v1.Sidecar")
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
        assert reply.status == health_pb2.HealthCheckResponse.SERVING

        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert "kvtide.v1.Sidecar" in reflected.get_services()
        pool = descriptor_pool.DescriptorPool(reflected)
        assert "Park" in pool.FindServiceByName("kvtide.v1.Sidecar").methods_by_name
        ours = pool.FindServiceByName("grpc.health.v1.Health")
        theirs = health_pb2.DESCRIPTOR.services_by_name["Health"]
        for name in ("Check", "Watch"):
            assert wire_form(ours.methods_by_name[name]) == wire_form(theirs.methods_by_name[name])


def wire_form(method):
    fields = [*method.input_type.fields, *method.output_type.fields]
    values = [(v.name, v.number) for f in fields if f.enum_type for v in f.enum_type.values]
    return method.server_streaming, [(f.full_name, f.number, f.type) for f in fields], values
