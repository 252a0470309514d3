"""Start one of llama.cpp's own programs with kvtide as its KV cache."""

import argparse
import itertools
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvtide import _core
from kvtide._cli import arguments as shared
from kvtide._options import Options
from kvtide._precheck import check_early

NAME = "llama"
EXAMPLE = "kvtide llama --budget 1GiB -- llama-server -m model.gguf"

PLUGIN = Path(_core.__file__).with_name("lib") / "libkvtide-llama.so"
_DEVICE = "KVTIDE"
_DEVICE_FLAGS = ("-dev", "--device")
_UNIFIED_FLAGS = ("-kvu", "--kv-unified")
# With no number of slots, the server unifies them. Its prompt cache has every token at full size.
_DEFAULTS = {"LLAMA_ARG_FLASH_ATTN": "on", "LLAMA_ARG_N_PARALLEL": "1", "LLAMA_ARG_CACHE_RAM": "0"}
_LISTING_SECONDS = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--budget", required=True, help="for each slot: a size, or a share of its 16-bit cache"
    )
    parser.add_argument("--policy", help="adaptive (the default), qevict, evict, recent or fixed")
    parser.add_argument(
        "--max-tokens",
        type=shared.at_least(1),
        help="the length that a share is of (default: a slot's context)",
    )
    parser.add_argument(
        "--model-id", help="text that saved snapshots and the profile must have too"
    )
    shared.add_core_options(parser.add_argument_group("cache options"), "llama.cpp's")
    parser.add_argument(
        "command",
        nargs="*",
        help="after --, the program and its arguments; with none, the variables are printed",
    )


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    options = shared.core_options(arguments, arguments.policy)
    options |= Options(max_tokens=arguments.max_tokens, model_id=arguments.model_id)
    check_early(arguments.budget, options)
    given = {"budget": arguments.budget, **options}
    return {
        **{name: os.environ.get(name, value) for name, value in _DEFAULTS.items()},
        "LLAMA_ARG_DEVICE": _DEVICE,
        "GGML_BACKEND_PATH": str(PLUGIN),
        **{f"KVTIDE_{name.upper()}": str(v) for name, v in given.items() if v is not None},
    }


def _check(command: Sequence[str]) -> None:
    """Refuses what the plugin could not tell of, or not until a second request."""
    for name, own in (("GGML_BACKEND_PATH", str(PLUGIN)), ("LLAMA_ARG_DEVICE", _DEVICE)):
        if os.environ.get(name, own) != own:
            raise ValueError(f"{name} is {os.environ[name]!r}, but kvtide needs it; unset it")
    for flag, value in itertools.pairwise(command):
        no_device = flag in ("-mg", "--main-gpu") and value.startswith("-")
        if no_device or (flag in _DEVICE_FLAGS and _DEVICE not in value.upper()):
            raise ValueError(f"{flag} {value} would leave kvtide out; remove it")
    for flag in set(_UNIFIED_FLAGS).intersection(command):
        raise ValueError(f"{flag} hides the sequences from kvtide; remove it, and pass -np N")


def _completed(command: Sequence[str]) -> list[str]:
    """llama-bench reads no variables."""
    if not any(Path(word).name == "llama-bench" for word in command):
        return list(command)
    needed = [(_DEVICE_FLAGS, _DEVICE), (("-fa", "--flash-attn"), "1")]
    missing = [(flags[0], value) for flags, value in needed if set(flags).isdisjoint(command)]
    return [*command, *itertools.chain(*missing)]


def _check_that_it_loads(command: Sequence[str], environment: Mapping[str, str]) -> None:
    try:
        listing = subprocess.run(
            [*command, "--list-devices"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_LISTING_SECONDS,
        )
    except OSError as error:
        raise OSError(f"cannot run {command[0]!r}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise ValueError(f"{command[0]} does not answer --list-devices; is it llama.cpp?") from None
    if f"{_DEVICE}:" in listing.stdout:
        return
    said = listing.stderr.splitlines()
    if own := [line for line in said if line.startswith("kvtide: ")]:
        raise ValueError(own[0].removeprefix("kvtide: "))
    causes = [line.strip() for line in said if "error" in line or "failed" in line][:2]
    raise ValueError(
        f"{command[0]} did not list kvtide's device ({'; '.join(causes) or 'it gave no cause'}); "
        "it must be one of llama.cpp's programs, built with shared libraries"
    )


def run(arguments: argparse.Namespace) -> None:
    variables = _variables(arguments)
    _check(arguments.command)
    if not arguments.command:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
        return
    environment = os.environ | variables
    _check_that_it_loads(arguments.command, environment)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that is inherited.
    os.execvpe(arguments.command[0], _completed(arguments.command), environment)
