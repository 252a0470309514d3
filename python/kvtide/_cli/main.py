"""The kvtide command."""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence

import kvtide
from kvtide._cli import (
    calibrate,
    chat,
    evaluate,
    generate,
    llama,
    native,
    plan,
    probe,
    record,
    status,
    tune,
)

_COMMANDS = (chat, tune, plan, generate, llama, evaluate, probe, calibrate, record, status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kvtide",
        description="A KV cache for LLM inference that holds each sequence under a byte budget.",
        epilog=f"example:\n  {plan.EXAMPLE}\n\n"
        "`kvtide COMMAND --help` gives each command's options and an example.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kvtide {kvtide.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        command = commands.add_parser(
            module.NAME,
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"example:\n  {module.EXAMPLE}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # A later flag could make a prefix mean something else.
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    for name, purpose in native.COMMANDS.items():
        commands.add_parser(name, help=purpose)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"kvtide: warning: {message}", file=sys.stderr)


def _shorten_spinning() -> None:
    """torch's idle threads spin for milliseconds, on the cores that the cache's threads need.

    OpenMP reads this when torch is imported.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def _run(argv: Sequence[str]) -> None:
    if argv and argv[0] in native.COMMANDS:
        native.hand_over(argv)
    try:
        arguments = _parser().parse_args(argv)
        if arguments.run is not llama.run:  # llama.cpp lends its own threads to the cache.
            _shorten_spinning()
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    finally:
        sys.stdout.flush()  # After --help too, so that a closed pipe shows here.


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 0, or with 2 and one line that names the cause."""
    try:
        _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python would otherwise complain when it flushes stdout on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (
        ValueError,
        MemoryError,
        ImportError,
        OSError,
        LookupError,
        kvtide.DeviceError,
    ) as error:
        print(f"kvtide: {error}", file=sys.stderr)
        return 2
    return 0
