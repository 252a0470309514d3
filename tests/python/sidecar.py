"""Real server processes, on sockets and ports of the test's own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np

from kvtide import Cache
from kvtide._cli.native import SERVER
from kvtide.client import connect

PROGRAM = os.environ.get("KVTIDE_TEST_SERVER", SERVER)
SANITIZED = "KVTIDE_TEST_SERVER" in os.environ
SHAPE = {"layers": 2, "query_heads": 4, "kv_heads": 2, "head_dim": 32, "budget": "100KiB"}
TOKENS = ["first-token-0123456789", "second-token-0123456789"]


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((count, heads, 32), np.float32) for heads in (4, 2, 2)]


def feed(cache, count, seed=0):
    return np.stack([cache.attend(layer, *rows(count, seed + layer)) for layer in range(2)])


def filled(make, tokens=300):
    cache = make(**SHAPE, model_id="one")
    feed(cache, tokens)
    return cache


def snapshot_of(size):
    """One that has a little more than that many bytes."""
    return Cache(**SHAPE).to_bytes(note=np.random.default_rng(size).bytes(size))


class Server:
    def __init__(self, folder, *flags, **options):
        self.folder = Path(folder)
        self.address = f"unix:{folder}/s"
        self._line = [PROGRAM, "--listen", self.address, "--threads", "2", *map(str, flags)]
        self._options = options
        self._clients = []
        self.start()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(self._line, stderr=log, **self._options)
        until(lambda: " ready" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log

    def kill(self):
        assert self.process.poll() is None, self.log
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def finish(self):
        for client in self._clients:
            client.close()
        assert self.stop() == 0, self.log

    def connect(self, address=None, **options):
        self._clients.append(connect(address or self.address, **options))
        return self._clients[-1]

    def tcp_address(self):
        return re.search(r"listening on (\S+:\d+)\n", self.log)[1]

    def metrics(self):
        port = re.search(r"metrics on port (\d+)", self.log)[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode().splitlines()
        return {x.split()[0]: float(x.split()[1]) for x in lines if not x.startswith("#")}

    def peak_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) << 10

    def holdings(self):
        """Its open descriptors, and its mappings of shared memory."""
        process = Path("/proc") / str(self.process.pid)
        return len(list((process / "fd").iterdir())), (process / "maps").read_text().count("memfd:")


@contextlib.contextmanager
def expendable_server(*flags):
    """One that a test may kill."""
    with tempfile.TemporaryDirectory(prefix="kvtide") as folder:
        server = Server(folder, *flags)
        yield server
        server.stop()


@contextlib.contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def refusal(folder, *flags):
    """What a server says when it will not start."""
    line = [PROGRAM, "--listen", "unix:other", *map(str, flags)]
    result = subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=30)
    assert result.returncode == 2, result.stderr
    return result.stderr


def self_signed(folder):
    """The files of a certificate for 127.0.0.1, and of its key."""
    certificate, key = folder / "cert", folder / "key"
    line = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    line += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(line, check=True, capture_output=True)
    return certificate, key


@contextlib.contextmanager
def script(source, *arguments):
    """A Python process that can import this module, and is killed afterwards."""
    with subprocess.Popen(
        [sys.executable, "-c", source, *map(str, arguments)],
        cwd=Path(__file__).parent,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGKILL)
