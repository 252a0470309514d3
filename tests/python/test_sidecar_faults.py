"""Seeded operations among kills, stops, restarts and a full store, against a model.

Two servers share a store. `KVTIDE_TEST_SEED` gives another run.
"""

import collections
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fault_client
from fault_client import ONE_LAYER, TIMEOUT, digest, fingerprint, note_for
from kvtide import Cache
from sidecar import rows, until
from valkey import Valkey

LEASE = 3
NAMES = "abcd"
ABSENT = None
# An order may close one session and open another; and the machine may be busy.
MOST_SECONDS = 2 * TIMEOUT + 1.5


class Client:
    """A process, and the model of its one sequence: a local cache for each state it may be in."""

    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, fault_client.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.process.stdout.readline()
        self.server, self.states = None, []
        self.shaken = False  # Whether a fault may have ended its session.
        self.bereft = False  # Whether its server was killed, which leaves nothing to rescue.

    def kill(self):
        self.process.kill()
        self.process.communicate()


class Run:
    def __init__(self, chance, servers, folder, valkey):
        self.chance, self.servers, self.folder, self.valkey = chance, servers, folder, valkey
        self.clients = [Client() for _ in range(3)]
        self.stored = {name: {ABSENT} for name in NAMES}  # What each name may hold.
        self.sequences = {}  # By rescue name, the states that each may be in.
        self.orphans = {server: set() for server in servers}  # Which it still owes a park.
        self.logs = ""
        self.fault = self.heal = None
        self.calm_since = 0
        self.tally = collections.Counter()

    def operate(self, number):
        client = self.chance.choice(self.clients)
        order, check = self.choose(client, number)
        print(json.dumps(order), file=client.process.stdin, flush=True)
        if self.heal is None and self.chance.random() < 0.15:
            time.sleep(self.chance.uniform(0, 0.006))
            self.strike(client)
        reply = client.process.stdout.readline() if client in self.clients else ""
        value, error, seconds = json.loads(reply) if reply else (None, "Killed", 0)
        print(number, order, self.fault, error, value)
        self.tally[error or "ok"] += 1
        assert seconds < MOST_SECONDS or self.fault == "stop client"
        if error == "ConnectionError":
            # A channel takes a second to find a server that is back.
            assert self.fault or time.monotonic() - seconds < self.calm_since + 1.5
        assert error != "BudgetError" or self.fault == "fill store"
        assert error != "LostError" or client.shaken
        check(value, error)
        if error == "LostError":
            client.server, client.states = None, []
        if self.heal is not None and self.chance.random() < 0.5:
            self.recover()

    def choose(self, client, number):
        """An order, and what checks its reply and brings the model up to date."""
        name = self.chance.choice(NAMES)
        if client.server is None:
            return self.connect(client)
        if not client.states:
            return self.create(client)
        if len(client.states) > 1:
            return self.settle(client)
        kind = self.chance.choice(
            ["step"] * 3 + ["park", "resume"] * 2 + ["send", "fetch", "delete"]
        )
        if kind == "step":
            return self.step(client, self.chance.choice([1, 40, 300]), number)
        if kind in ("resume", "fetch"):
            return (kind, name), lambda value, error: self.check_read(name, value, error)
        if kind == "delete":
            return (kind, name), lambda _, error: self.write(name, ABSENT, error)
        cache = client.states[0] if kind == "park" else Cache(**ONE_LAYER)
        content = digest(note_for(number)), fingerprint(cache)
        return (kind, name, number), lambda _, error: self.write(name, content, error)

    def connect(self, client):
        server, client.shaken = self.chance.choice(self.servers), self.fault is not None
        client.bereft = False

        def check(_, error):
            client.server = None if error else server

        return ("connect", server.address, self.chance.choice(["shared", "inline"])), check

    def create(self, client):
        def check(name, error):
            if not error:
                client.name, client.states = name, [Cache(**ONE_LAYER, threads=2)]
                self.sequences[name] = client.states

        return ("create",), check

    def step(self, client, tokens, seed):
        after = client.states[0].fork()
        expected = digest(after.attend(0, *rows(tokens, seed)))

        def check(output, error):
            assert error or output == expected
            assert error in (None, "ConnectionError", "LostError", "Killed")
            if not error:
                client.states[:] = [after]
            elif "did not run" not in (output or ""):
                client.states.append(after)

        return ("step", tokens, seed), check

    def settle(self, client):
        def check(tokens, error):
            if not error:
                (state,) = (one for one in client.states if one.stats().tokens_seen == tokens)
                client.states[:] = [state]

        return ("count",), check

    def write(self, name, content, error):
        if error is None:
            self.stored[name] = {content}
        elif error in ("ConnectionError", "Killed"):
            self.stored[name].add(content)
        elif error == "NotFoundError":
            assert content is ABSENT
            assert ABSENT in self.stored[name]

    def check_read(self, name, value, error):
        if error in (None, "NotFoundError"):
            assert (ABSENT if error else tuple(value)) in self.stored[name]

    def strike(self, client):
        kinds = [
            "kill client",
            "stop client",
            "kill server",
            "stop server",
            "end server",
            "fill store",
        ]
        self.fault = self.chance.choice(kinds + ["kill valkey", "stop valkey"] * bool(self.valkey))
        self.tally[self.fault] += 1
        verb, whom = self.fault.split()
        server = client.server or self.servers[0]
        target = {"client": client, "server": server}.get(whom, self.valkey)
        for other in self.clients:
            other.shaken |= other is target or (whom == "server" and other.server in (server, None))
            other.bereft |= self.fault == "kill server" and other.server is server
        if verb == "fill":
            self.limit_store(True)
            self.heal = lambda: self.limit_store(False)
        elif verb == "stop":
            target.process.send_signal(signal.SIGSTOP)
            self.heal = lambda: target.process.send_signal(signal.SIGCONT)
            if whom == "client":
                time.sleep(self.chance.choice([0.1, LEASE + 0.2]))
                self.heal()
        elif whom == "client":
            tokens = [state.stats().tokens_seen for state in client.states]
            if tokens and all(tokens) and not client.bereft:
                self.orphans[server].add(client.name)
            client.kill()
            self.clients[self.clients.index(client)] = Client()
            self.heal = lambda: None
        else:
            assert target.kill() is None if verb == "kill" else target.stop() == 0
            self.heal = target.start
            if whom == "server":
                self.logs += server.log
                assert verb == "kill" or all(
                    f"parked {n}\n" in self.logs for n in self.orphans[server]
                )
                self.orphans[server].clear()

    def limit_store(self, full):
        if self.valkey:
            self.valkey.call("CONFIG", "SET", "maxmemory", int(full))
            return
        for server in self.servers:
            most = len(server.log) + 20_000 if full else resource.RLIM_INFINITY
            resource.prlimit(
                server.process.pid, resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY)
            )

    def recover(self):
        self.heal()
        self.fault = self.heal = None
        self.calm_since = time.monotonic()

    def check_the_end(self):
        for client in self.clients:
            client.kill()
        for server in self.servers:
            until(lambda server=server: server.metrics()["kvtide_sessions"] == 0)
            until(lambda server=server: server.holdings()[1] == 0)
            assert server.metrics()["kvtide_reserved_bytes"] == 0
            assert server.holdings()[0] < 40
            self.logs += server.log
            assert all(f"parked {name}\n" in self.logs for name in self.orphans[server])
        orders = fault_client.Orders()
        orders.client = self.servers[0].connect()
        present = {snapshot.name for snapshot in orders.client.snapshots()}
        for name in NAMES:
            assert (orders.resume(name) if name in present else ABSENT) in self.stored[name]
        for name, states in self.sequences.items():
            if name in present or f"parked {name}\n" in self.logs:
                self.tally["rescued"] += 1
                assert orders.resume(name)[1] in map(fingerprint, states)
        for name in present:
            orders.delete(name)
        self.check_only_litter_is_left(orders.client)

    def check_only_litter_is_left(self, client):
        for server in self.servers:
            until(lambda server=server: server.metrics()["kvtide_store_bytes"] == 0)
        if self.valkey:
            for key in set(self.valkey.call("KEYS", "*")) - {"kvtide:changes"}:
                assert 0 < int(self.valkey.call("TTL", key)[0]) <= 600
            return
        for path in Path(self.folder).iterdir():
            os.utime(path, (0, time.time() - 601))
        assert (client.snapshots(), list(Path(self.folder).iterdir())) == ([], [])


@pytest.fixture(params=["directory", "valkey"])
def valkey(request, tmp_path):
    if request.param == "directory":
        yield None
    else:
        with Valkey(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as running:
            yield running


@pytest.mark.parametrize("operations", [60, pytest.param(1000, marks=pytest.mark.long)])
def test_nothing_acknowledged_is_lost_among_faults(valkey, serve, tmp_path, operations):
    store = valkey.url if valkey else tmp_path
    flags = ["--store", store, "--lease", f"{LEASE}s", "--metrics", "127.0.0.1:0"]
    chance = random.Random(int(os.environ.get("KVTIDE_TEST_SEED", "21")))
    run = Run(chance, [serve(*flags) for _ in range(2)], tmp_path, valkey)
    try:
        for number in range(operations):
            run.operate(number)
    finally:
        if run.heal is not None:
            run.recover()
        for client in run.clients:
            client.process.kill()
    run.check_the_end()
    print(dict(run.tally))
    assert run.tally["ok"] > operations / 2
