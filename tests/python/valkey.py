"""Real Valkey processes: conda-forge's if it is installed, and otherwise Debian's Redis."""

import os
import signal
import socket
import subprocess
from pathlib import Path

from sidecar import until

_CONDA = Path(os.environ.get("KVTIDE_TEST_PEERS", "/nowhere")) / "valkey" / "bin"
SERVER, CLI = (
    _CONDA / f"valkey-{name}" if _CONDA.exists() else f"redis-{name}" for name in ("server", "cli")
)
PASSWORD = "p@ss:word"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Valkey:
    def __init__(self, folder, *flags):
        self.folder, self.port = Path(folder) / "valkey", free_port()
        self.folder.mkdir(exist_ok=True)
        self.url = f"valkey://:{PASSWORD}@127.0.0.1:{self.port}/2"
        self._line = [SERVER, "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self._line += ["--requirepass", PASSWORD, "--dir", self.folder, "--logfile", "log", *flags]
        self.start()

    def start(self):
        log = self.folder / "log"
        log.write_text("")
        self.process = subprocess.Popen(list(map(str, self._line)))
        until(lambda: "Ready to accept" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def call(self, *words, database=2, data=None):
        """The lines of the reply. `data` is the last argument."""
        line = [CLI, "-p", self.port, "-n", database, *["-x"] * (data is not None), *words]
        environment = {**os.environ, "REDISCLI_AUTH": PASSWORD}
        done = subprocess.run(
            list(map(str, line)), input=data, env=environment, capture_output=True, check=True
        )
        return done.stdout.decode().split()

    def calls_of(self, command):
        for line in self.call("INFO", "commandstats"):
            if line.startswith(f"cmdstat_{command}:calls="):
                return int(line.partition("=")[2].partition(",")[0])
        return 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
