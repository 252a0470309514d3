"""How `kvtide generate` keeps a conversation in a sidecar, and goes on with it."""

import argparse
import json
from typing import TYPE_CHECKING, Any

from kvtide._options import AMPLE, Options, translate

if TYPE_CHECKING:
    from kvtide.client import Client, RemoteCache
    from kvtide.hf import TideCache

# A conversation keeps these options for life. Each is named as its flag.
_FIXED = (
    *("policy", "hot_dtype", "sink_tokens", "recent_tokens", "kv_types", "nvm_noise"),
    *("backing", "backing_limit"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sidecar options")
    group.add_argument("--server", help="unix:PATH or HOST:PORT of a sidecar to hold the cache")
    group.add_argument("--park", metavar="NAME", help="keep the conversation there afterwards")
    group.add_argument(
        "--resume", metavar="NAME", help="go on with one; of its options, only --budget can change"
    )


def connect(arguments: argparse.Namespace, options: Options) -> "Client | None":
    """Also refuses now what would otherwise fail only after the model has run."""
    if arguments.server is None:
        if arguments.park is not None or arguments.resume is not None:
            raise ValueError("--park and --resume need --server")
        return None
    if arguments.device != "cpu" or arguments.threads or arguments.kernels:
        raise ValueError("with --server, the device, threads and kernels are the server's")
    if arguments.park is not None and not 1 <= len(arguments.park.encode()) <= 100:
        raise ValueError("--park takes a name of 1 to 100 bytes")
    import kvtide.client

    client = kvtide.client.connect(arguments.server)
    if arguments.park is not None or arguments.resume is not None:
        names = [snapshot.name for snapshot in client.snapshots()]
        if arguments.resume not in (None, *names):
            raise ValueError(f"there is no snapshot named {arguments.resume!r}; see kvtide status")
    if arguments.resume is not None:
        parked = client.resume(arguments.resume)
        try:
            _check_unchanged(parked, arguments, options)
        finally:
            parked.release()
    return client


def _unreported(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags whose options a sidecar does not report, so that the note must keep them."""
    return {"profile": arguments.profile, "no_probe": not arguments.probe}


def park(cache: "TideCache", arguments: argparse.Namespace, tokens: list[int]) -> None:
    note = {"tokens": tokens, "flags": _unreported(arguments)}
    cache.park(arguments.park, note=json.dumps(note).encode())


def _read_note(note: bytes, seen: int) -> tuple[list[int], dict[str, Any]]:
    try:
        content = json.loads(note)
        tokens, flags = list(map(int, content["tokens"])), dict(content.get("flags", {}))
    except (ValueError, LookupError, TypeError):
        tokens, flags = [], {}
    if len(tokens) != seen + 1:
        raise ValueError("that snapshot has no token ids; resume only what --park has kept")
    return tokens, flags


def _check_unchanged(
    parked: "RemoteCache", arguments: argparse.Namespace, options: Options
) -> None:
    flags = _read_note(parked.note, parked.stats().whole_tokens)[1]
    asked, kept = translate([], AMPLE, options)[0], parked._options
    if asked.backing and kept.backing:
        asked.backing = kept.backing  # The server chooses the place.
    given = [name for name in _FIXED if getattr(arguments, name) is not None]
    changed = [name for name in given if getattr(asked, name) != getattr(kept, name)]
    changed += [n for n, now in _unreported(arguments).items() if now and flags.get(n, now) != now]
    if changed:
        raise ValueError(
            f"--{changed[0].replace('_', '-')} is not as it was when {arguments.resume!r} began, "
            "and a conversation keeps it; leave it out, or start again without --resume"
        )


def sizing(cache: Any) -> dict[str, Any]:
    """The options of a resumed conversation that decide what a budget comes to in bytes."""
    parked = cache.sequences[0]._options
    names = ("max_tokens", "policy", "hot_dtype", "sink_tokens", "recent_tokens", "kv_types")
    return {field.name: value for field, value in parked.ListFields() if field.name in names}


def resume(cache: "TideCache", arguments: argparse.Namespace) -> list[int]:
    """Has a new cache become the conversation, and gives that one's tokens."""
    tokens, flags = _read_note(cache.resume(arguments.resume), cache.get_seq_length())
    if flags:
        arguments.profile, arguments.probe = flags.get("profile"), not flags.get("no_probe")
    return tokens
