"""Reads the text files that users give."""

import json
import re
import unicodedata
from pathlib import Path
from typing import Any

MAX_TEXT_BYTES = 64 << 20
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def read_text(path: Path) -> str:
    """The file's text, from UTF-8, UTF-16 or UTF-32, with "\\n" for every line ending.

    Accents are composed, as some systems save them apart and tokenizers mostly know them so.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; give a text file") from None
    if len(data) > MAX_TEXT_BYTES:
        raise ValueError(f"{path} is over the limit of 64 MiB; give a part of it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is binary, or in an old encoding (byte {error.start} is not "
            f"{error.encoding.upper()}); give a text file saved as UTF-8"
        ) from None
    if _CONTROL.search(text):
        raise ValueError(f"{path} is binary (it has control characters); give a text file")
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file with text in it")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return document
