"""Reads a chat's lines from standard input, and acts on each."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kvtide._cache import Cache
from kvtide._cli.tiers import picture
from kvtide._files import check_writable

if TYPE_CHECKING:
    from kvtide.hf import Conversation

HELP = """\
/undo        drop the last question and its answer
/edit TEXT   replace the last question, and answer it
/regenerate  answer the last question again, by sampling
/history     show the conversation
/tiers       show which tokens are exact, quantized and deleted
/save FILE   save the conversation, for --resume
/help        show this
/quit        leave, as Ctrl-D does
Ctrl-C stops an answer. Begin a question with // if it should begin with /."""
_RESAMPLING_TEMPERATURE = 0.7


def _say(text: str) -> None:
    """Standard output has only what was asked for."""
    print(text, file=sys.stderr, flush=True)


def show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty() and total > 256:
        text = f"reading {done:,} of {total:,} tokens" if done < total else ""
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _print_text(text: str) -> None:
    """A model's control characters must not drive the terminal."""
    shown = (c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))
    print("".join(shown), end="", flush=True)


class Session:
    def __init__(self, chat: "Conversation", max_new_tokens: int, temperature: float) -> None:
        self._chat, self._max_new_tokens, self._temperature = chat, max_new_tokens, temperature
        self._is_over = False

    def run(self) -> None:
        """At a terminal, a mistake or Ctrl-C leaves the chat going. In a script, either ends it."""
        if not sys.stdin.isatty():
            while not self._is_over and (line := sys.stdin.readline()):
                self._act(line.removeprefix("\N{BYTE ORDER MARK}"))
            return
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives input() its editing and history.)
        _say("Type a question, or /help. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while not self._is_over:
            try:
                self._act(self._prompt())
            except KeyboardInterrupt:
                _say("(stopped)")
            except BrokenPipeError:
                raise
            except (ValueError, MemoryError, OSError) as error:
                _say(f"kvtide: {error}")

    def _prompt(self) -> str:
        try:
            if sys.stdout.isatty():
                return input("> ")
            print("> ", end="", file=sys.stderr, flush=True)
            return input()
        except EOFError:
            _say("")
            return "/quit"
        except KeyboardInterrupt:
            _say("\n(/quit or Ctrl-D leaves)")
            return ""

    def _act(self, line: str) -> None:
        if not (line := line.strip()):
            return
        try:
            line.encode()
        except UnicodeEncodeError:
            raise ValueError("that line is not UTF-8; give text in that encoding") from None
        if not line.startswith("/") or line.startswith("//"):
            self._answer(self._chat.ask, self._temperature, line.removeprefix("/"))
            return
        match line.split(maxsplit=1):
            case ["/edit", text]:
                self._answer(self._chat.edit, self._temperature, text)
            case ["/regenerate"]:
                self._answer(self._chat.regenerate, self._temperature or _RESAMPLING_TEMPERATURE)
            case ["/undo"]:
                self._chat.undo()
                _say("Dropped the last question and its answer.")
            case ["/history"]:
                for message in self._chat.messages:
                    _print_text(f"{message['role']}: {message.get('content')}\n")
            case ["/tiers"]:
                cache = cast(Cache, self._chat.cache.sequences[0])
                print(picture(cache, len(cache._layers)), flush=True)
            case ["/save", name]:
                path = Path(name).expanduser() if name.startswith("~/") else Path(name)
                check_writable(path)
                self._chat.save(path)
                _say(f"Saved to {path}; go on with --resume.")
            case ["/help"]:
                print(HELP, flush=True)
            case ["/quit"]:
                self._is_over = True
            case [name, *_]:
                usages = (row.partition("  ")[0] for row in HELP.splitlines())
                usage = next((one for one in usages if one.split()[0] == name), None)
                raise ValueError(f"write {usage}" if usage else f"{name} is no command; see /help")

    def _answer(self, method: Callable[..., str], temperature: float, *text: str) -> None:
        options: dict[str, Any] = {"do_sample": temperature > 0}
        if temperature > 0:
            options["temperature"] = temperature
        try:
            method(*text, on_text=_print_text, max_new_tokens=self._max_new_tokens, **options)
        except KeyboardInterrupt:
            print(flush=True)
            raise
        print(flush=True)
