"""kvtide chat, at a terminal and in a script."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from chats import DOCUMENT, chat_model, stock_answer, user
from helpers import TESTDATA
from kvtide._cache import Cache
from kvtide._saved_chat import SavedChat

SAMPLE = TESTDATA / "chat-v1.kvtide"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """The folder of a model, with a document in it; the model; and its tokenizer."""
    path = tmp_path_factory.mktemp("a model")
    parts = chat_model(max_position_embeddings=32768)
    for part in parts:
        part.save_pretrained(path)
    (path / "tides.txt").write_text(DOCUMENT)
    return path, *parts


class Terminal:
    """A tmux server of its own, with one window."""

    def __init__(self, socket):
        self._tmux = ["tmux", "-S", socket, "-f", os.devnull]

    def tmux(self, *arguments, check=True):
        line = [*self._tmux, *map(str, arguments)]
        return subprocess.run(line, check=check, capture_output=True, text=True).stdout

    def wait_for(self, pattern):
        """For the screen to end with it."""
        deadline = time.monotonic() + 120
        while True:
            screen = self.tmux("capture-pane", "-p", "-J", "-S", "-").rstrip()
            screen = re.sub(" +\n", "\n", screen)
            if found := re.search(pattern + r"\Z", screen):
                return found
            assert time.monotonic() < deadline, screen
            assert "status" not in screen.rpartition("\n")[2], screen
            time.sleep(0.02)

    def type(self, line, then):
        self.tmux("send-keys", "-l", line)
        self.tmux("send-keys", "Enter")
        return self.wait_for(f"> {re.escape(line)}\n{then}")


@pytest.fixture
def terminal():
    # pytest's own folders can be too long for a socket.
    with tempfile.TemporaryDirectory(prefix="kvtide") as folder:
        terminal = Terminal(Path(folder) / "tmux")
        yield terminal
        terminal.tmux("kill-server", check=False)


@pytest.fixture
def chat(command, monkeypatch):
    def run(lines, *arguments):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        return command("chat", *arguments)

    return run


@pytest.mark.skipif(shutil.which("tmux") is None, reason="tmux is not installed")
def test_a_chat_is_edited_interrupted_saved_and_resumed(talker, terminal, tmp_path):
    folder, model, tokenizer = talker
    chat = shlex.join([sys.executable, "-m", "kvtide", "chat", str(folder)])
    # The first chat's answers never end by themselves, so each is interrupted.
    script = f"""
        trap : INT
        {chat} -d {shlex.quote(str(folder / "tides.txt"))} --system 'Be brief.' \\
          --budget lossless --hot-dtype f32 --max-new-tokens 30000 &&
          echo again && {chat} --resume 'my talk' --max-new-tokens 8
        echo status $?; read _
    """
    terminal.tmux("new-session", "-d", "-x", 200, "-c", tmp_path, "sh", "-c", script)
    terminal.wait_for("\n>")
    for said in ("Who?", "When?", "/edit Where?"):
        terminal.type(said, r"\w{8,}")
        terminal.tmux("send-keys", "C-c")
        terminal.wait_for(r"\(stopped\)\n>")
    terminal.type("/save missing/talk", "kvtide: cannot write.*\n>")
    terminal.type("/tiers", r"hot  \|#{64}\| 100%\n(.*\n)+>")
    terminal.type("/save my talk", "Saved.*\n>")
    terminal.tmux("send-keys", "C-d")
    terminal.wait_for("again\n(.*\n)*>")
    resumed = terminal.type("Why?", "(.+)\n>")[1]
    terminal.tmux("send-keys", "C-d")
    terminal.wait_for("status 0")

    saved = SavedChat.from_bytes(Cache.load(tmp_path / "my talk").note).messages
    assert saved[::2] == [user("Who?"), user("Where?")]
    whole = [{"role": "system", "content": "Be brief."}, user(f"{DOCUMENT}\n\nWho?"), *saved[1:]]
    for turn in (2, 4):
        assert whole[turn]["content"][:8] == stock_answer(model, tokenizer, whole[:turn], 8)
    assert resumed == stock_answer(model, tokenizer, [*whole, user("Why?")], 8)


def test_a_script_gets_only_what_it_asked_for(talker, chat):
    line = [talker[0], "--max-new-tokens", 4, "--no-probe"]
    script = "\N{BYTE ORDER MARK}//Who?\r\n\nWhen?\n/regenerate\n/undo\n/history\n/quit\nWhy?\n"
    status, output, _ = chat(script, *line)
    first, _, _, *history = output.splitlines()
    assert (status, history) == (0, ["user: /Who?", f"assistant: {first}"])
    for script, cause in (("/edit", "write /edit TEXT"), ("/x", "no command"), ("/undo", "yet")):
        status, output, errors = chat(f"{script}\nWho?", *line)
        assert (status, output, cause in errors) == (2, "", True)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--resume", SAMPLE, "--budget", "1MiB"], "--budget cannot take effect"),
        (["--resume", SAMPLE, "--system", "Hi"], "--system cannot take effect"),
        (["--resume", SAMPLE, "-d", __file__], "--document cannot take effect"),
        (["--resume", SAMPLE, "--no-probe"], "--no-probe cannot take effect"),
        (["--resume", SAMPLE, "--backing", "memory"], "--backing cannot take effect"),
        (["--resume", TESTDATA / "tidecache-v1.kvtide"], "with no messages"),
        (["--resume", __file__], "not a kvtide snapshot"),
        (["--resume", "missing"], "no such file"),
        (["-d", "missing"], "cannot read missing"),
        (["--budget", "much"], "budget"),
        (["--system", " "], "--system is empty"),
        (["--temperature", "nan"], "not a number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_are_checked_before_the_model_loads(chat, flags, cause, tmp_path):
    status, _, errors = chat("", tmp_path, *flags)
    assert (status, cause in errors) == (2, True)
