"""llama.cpp's own programs, run with kvtide and without."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

AMPLE = "--budget=1GiB"
# About a fifth of what 1,000 tokens of the tiny llama take.
TIGHT = "--budget=320KiB"


def command_line(program, arguments, kvtide):
    """`kvtide` has the options of `kvtide llama`, or is None for the stock cache."""
    launcher = [] if kvtide is None else [sys.executable, "-m", "kvtide", "llama", *kvtide, "--"]
    # ggml's flash attention sums in 16 bits, which is enough to break a near tie the other way.
    stock = ["-fa", "off"] if kvtide is None else []
    return [*map(str, [*launcher, program, *stock, *arguments])]


def run(program, *arguments, kvtide=None, status=0, **variables):
    result = subprocess.run(
        command_line(program, arguments, kvtide),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=300,
    )
    assert result.returncode == status, result.stderr[-3000:]
    return result


def attended(said):
    """The tokens that the plugin says it has attended."""
    return sum(map(int, re.findall(r"kvtide: attended (\d+) tokens", said)))


class _Connection(http.client.HTTPConnection):
    def connect(self):
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.settimeout(120)
        self.sock.connect(self.path)


class Server(contextlib.AbstractContextManager):
    """A llama-server on a socket of its own. What it `said` is there once it has stopped."""

    def __init__(self, build, model, *flags, kvtide=None):
        # pytest's own folders can be too long for a socket.
        self._folder = tempfile.TemporaryDirectory(prefix="kvtide")
        self._socket = f"{self._folder.name}/llama.sock"
        self._log = Path(self._folder.name) / "log"
        flags = ["-m", model, "--host", self._socket, "-t", 2, "--cache-ram", 0, *flags]
        with self._log.open("w") as log:
            line = command_line(build / "llama-server", ["-c", 4096, *flags], kvtide)
            self.process = subprocess.Popen(line, stdout=log, stderr=log)

    def __enter__(self):
        for _ in range(1200):
            with contextlib.suppress(OSError):
                if self.ask("/health").get("status") == "ok":
                    return self
            if self.process.poll() is not None:
                break
            time.sleep(0.05)
        self.__exit__()
        raise AssertionError(self.said[-3000:])

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()
        self.said = self._log.read_text(errors="replace")
        self._folder.cleanup()

    def ask(self, path, body=None):
        with contextlib.closing(_Connection("localhost")) as connection:
            connection.path = self._socket
            connection.request("GET" if body is None else "POST", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def complete(self, prompt, count=24, **options):
        greedy = {"temperature": 0, "return_tokens": True, "ignore_eos": True}
        return self.ask("/completion", {"prompt": prompt, "n_predict": count, **greedy, **options})

    def slot(self, action, number, name):
        return self.ask(f"/slots/{number}?action={action}", {"filename": name})
