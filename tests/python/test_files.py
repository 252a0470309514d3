"""Files as users save them, and commands that are cut short."""

import json
import os
import shutil
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import pytest

import kvtide
from helpers import TESTDATA
from kvtide._files import replacing
from kvtide._profile import read_profile
from kvtide._text import read_text
from sidecar import SHAPE, TOKENS, feed, until

KVTIDE = Path(sys.executable).with_name("kvtide")


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def saved(request, tmp_path):
    """Writes a text as Windows might, in a folder with spaces and accents."""

    def save(text):
        path = tmp_path / "Mes données" / "copie (2) é.txt"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, request.param, newline="\r\n")
        return path

    return save


def test_a_text(saved):
    text = "Un café\n東京\n"
    assert read_text(saved(text)) == read_text(saved(unicodedata.normalize("NFD", text))) == text


def test_a_config(saved, folder, command):
    def plan(path):
        return json.loads(command("plan", path, "--json")[1]) | {"model": None}

    assert plan(saved((folder / "config.json").read_text())) == plan(folder)


def test_a_profile(saved, replay, real_trace):
    clean = TESTDATA / "profile-v1.json"
    path = saved(clean.read_text())
    assert read_profile(path) == read_profile(clean)
    ours, theirs = (replay(real_trace, "--profile", one)[0]["policies"] for one in (path, clean))
    assert ours == theirs


def test_a_token_list(saved, serve):
    server = serve("--token-file", saved("# Équipe\n" + "\n".join(TOKENS) + "\n"))
    assert all(server.connect(token=token).sequences() == {} for token in TOKENS)
    with pytest.raises(PermissionError):
        server.connect(token="no-such-token-0123456789")


def test_paths_may_have_spaces_and_accents(tmp_path, serve, native, real_trace):
    place = tmp_path / "Mes données"
    place.mkdir()
    cache = kvtide.Cache(**SHAPE, backing=place)
    feed(cache, 400)
    cache.save(place / "é t")
    assert kvtide.Cache.load(place / "é t", backing=place).to_bytes() == cache.to_bytes()
    client = serve("--store", place / "à garder").connect()
    client.import_snapshot("x", cache.to_bytes())
    assert client.export_snapshot("x") == cache.to_bytes()
    trace = shutil.copy(real_trace, place / "trace é")
    assert native(trace, "--html", place / "page é").returncode == 0
    assert "trace é" in (place / "page é").read_text()


def test_a_write_that_is_cut_short_leaves_the_old_file(tmp_path):
    (tmp_path / "old").write_text("old")
    (tmp_path / "link").symlink_to("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "link") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "old": "old",
        "link": "old",
    }
    with replacing(tmp_path / "link") as partial:
        partial.write_text("new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "old").read_text()) == (True, "new")


def test_a_pipe_is_not_replaced_by_an_output(command, handbook, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    status, _, error = command("record", "no-model", handbook, "-o", tmp_path / "pipe")
    assert (status, "a pipe or a device" in error) == (2, True)


def start(line, **options):
    return subprocess.Popen(
        [KVTIDE, *map(str, line)],
        stderr=subprocess.PIPE,
        text=True,
        # A shell has background jobs, such as this test may be, ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def interrupt(process):
    process.send_signal(signal.SIGINT)
    assert process.wait(60) in (128 + signal.SIGINT, -signal.SIGINT)
    assert all(line.endswith("%") for line in process.stderr.read().splitlines())


@pytest.mark.parametrize(
    "line",
    [
        ["record", "--chunk", 1, "-o", "trace"],
        pytest.param(["generate", "-p", "Why?", "--chunk", 1, "-d"], marks=pytest.mark.long),
        pytest.param(["eval", "--passages", 1, "--plot", "plot.png"], marks=pytest.mark.long),
        pytest.param(["calibrate"], marks=pytest.mark.long),
    ],
    ids=lambda line: line[0],
)
def test_ctrl_c_ends_a_model_command_and_leaves_no_file(line, folder, handbook, tmp_path):
    name, *flags = line
    ending = [*flags, handbook] if name == "generate" else [handbook, *flags]
    with start([name, folder, *ending], cwd=tmp_path) as process:
        assert process.stderr.readline().endswith("%\n")
        interrupt(process)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["plan", "adjudicate"])
def test_ctrl_c_ends_a_command_that_waits_for_input(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with start([name, tmp_path / "pipe"]) as process, (tmp_path / "pipe").open("w"):
        interrupt(process)


def test_ctrl_c_ends_a_replay_and_leaves_no_file(real_trace, tmp_path):
    line = ["replay", *[real_trace] * 200, "--html", "page.html"]
    with start(line, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        interrupt(process)
    assert list(tmp_path.iterdir()) == []


def test_ctrl_c_stops_the_server(serve):
    server = serve()
    server.process.send_signal(signal.SIGINT)
    until(lambda: server.process.poll() is not None)
    assert (server.process.returncode, (server.folder / "s").exists()) == (0, False)


def test_a_closed_pipe_ends_a_command_in_silence(folder, real_trace, serve, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    for line in (
        ["plan", folder],
        ["generate", folder, "-p", "Why?"],
        ["status", "--server", serve().address],
        ["replay", real_trace, "--html", "page.html"],
        ["adjudicate", TESTDATA / "contract" / "evaluated.json"],
    ):
        with start(line, cwd=tmp_path, stdout=writer) as process:
            assert [said for said in process.stderr if not said.endswith("%\n")] == []
            assert process.wait() in (128 + signal.SIGPIPE, -signal.SIGPIPE)
    os.close(writer)
    assert list(tmp_path.iterdir()) == []
