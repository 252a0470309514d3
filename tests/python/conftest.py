import contextlib
import json
import subprocess
import tempfile
from pathlib import Path

import pytest
import transformers

from helpers import TESTDATA, TRAINED_MODEL, tiny_model
from kvtide._cli.main import main
from kvtide._cli.native import REPLAY
from sidecar import Server
from valkey import Valkey


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """So that no test reads or writes the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVTIDE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def handbook():
    return Path(__file__).parents[2] / "examples" / "handbook.txt"


@pytest.fixture(scope="session")
def real_trace():
    return TESTDATA / "trace-v1.safetensors"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("a [red]modèl $x$")
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRAINED_MODEL)
    tokenizer.save_pretrained(path)
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=4096).save_pretrained(path)
    return path


@pytest.fixture
def command(capfd):
    """Runs the kvtide command, and gives its exit status, standard output and standard error."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return (status, *capfd.readouterr())

    return run


@pytest.fixture
def native():
    """Runs kvtide-replay to its end."""

    def run(*arguments, **options):
        line = [REPLAY, *map(str, arguments)]
        return subprocess.run(line, capture_output=True, text=True, timeout=120, **options)

    return run


@pytest.fixture
def replay(native):
    """Gives the reports of a replay, which must succeed."""

    def run(*arguments):
        result = native(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    return run


@pytest.fixture(params=["directory", "valkey"])
def store(request, tmp_path):
    if request.param == "directory":
        yield tmp_path / "the store"
    else:
        with Valkey(tmp_path) as valkey:
            yield valkey.url


@pytest.fixture
def serve():
    """Starts servers, each of which must in the end stop cleanly."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            # pytest's own folders can be too long for a socket.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="kvtide"))
            server = Server(folder, *flags, **options)
            stack.callback(server.finish)
            return server

        yield start
