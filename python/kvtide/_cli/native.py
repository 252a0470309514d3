"""The commands that a bundled executable carries out."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kvtide import _core

REPLAY = Path(_core.__file__).with_name("bin") / "kvtide-replay"
COMMANDS = {
    "replay": "Replay a recorded trace, and get a verdict: integrate, abstain or delegate.",
    "adjudicate": "Judge a qevicteval/v1 request, or check fixtures.",
}


def hand_over(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with the executable."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    try:
        os.execv(REPLAY, [REPLAY.name, *arguments])
    except OSError as error:
        raise OSError(f"cannot run {REPLAY}: {error.strerror}; install kvtide again") from None


def replay_main() -> NoReturn:
    """The kvtide-replay command."""
    hand_over(sys.argv[1:])
