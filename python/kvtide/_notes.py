"""The envelope in which a TideCache puts its caller's note; see docs/transformers.md."""

import json
import struct

MAGIC, VERSION = b"\x89kvtide-hf\r\n", 1
HEAD = struct.Struct(f"<{len(MAGIC)}sI")


def own_bytes(note: bytes) -> bytes:
    """The caller's part of a note. It needs no torch, unlike the rest."""
    if not note.startswith(HEAD.pack(MAGIC, VERSION)):
        return note
    try:
        (length,) = struct.unpack_from("<Q", note, HEAD.size)
        data = HEAD.size + 8 + length
        start, end = json.loads(note[HEAD.size + 8 : data])["note"]["data_offsets"]
        return note[data + start : data + end]
    except (struct.error, LookupError, TypeError, ValueError):
        return note
