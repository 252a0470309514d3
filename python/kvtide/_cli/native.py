"""The commands that a bundled executable carries out."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kvtide import _core

REPLAY = Path(_core.__file__).with_name("bin") / "kvtide-replay"
SERVER = REPLAY.with_name("kvtide-server")
COMMANDS = {
    "replay": "Replay a recorded trace, and get a verdict: integrate, abstain or delegate.",
    "adjudicate": "Judge a qevicteval/v1 request, or check fixtures.",
    "serve": "Hold sequences for serving engines, over gRPC.",
}


def hand_over(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with the executable."""
    program = REPLAY
    if arguments and arguments[0] == "serve":
        program, arguments = SERVER, arguments[1:]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execv(program, [program.name, *arguments])
    except OSError as error:
        remedy = "install kvtide again, with neither KVTIDE_REPLAY nor KVTIDE_SERVER off"
        raise OSError(f"cannot run {program}: {error.strerror}; {remedy}") from None


def replay_main() -> NoReturn:
    """The kvtide-replay command."""
    hand_over(sys.argv[1:])


def server_main() -> NoReturn:
    """The kvtide-server command."""
    hand_over(["serve", *sys.argv[1:]])
