"""Reads a user's questions: a table, JSON Lines, or a data set in SQuAD's format."""

import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvtide._eval.questions import Question
from kvtide._text import read_json, read_text

_KIND = "file"
_DELIMITERS = "\t,;|"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'[\s\[]*\{\s*"')
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


@dataclasses.dataclass(frozen=True)
class Paragraph:
    text: str
    questions: list[Question]


def is_squad(path: Path) -> bool:
    """Whether it is a .json that holds no plain list of questions."""
    if path.suffix.lower() != ".json":
        return False
    _, first = next(_json_values(path, read_text(path)), (0, None))
    return isinstance(first, dict) and "question" not in map(_column, first)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise TypeError
    return value.strip()


def _paragraph(entry: Any) -> Paragraph:
    questions = [
        Question(_KIND, _text(qa["question"]), [[_text(one["text"])] for one in qa["answers"]])
        for qa in entry["qas"]
        if qa["answers"]
    ]
    return Paragraph(_text(entry["context"]), questions)


def read_squad(path: Path) -> list[Paragraph]:
    """The questions that SQuAD 2 marks as unanswerable are left out."""
    document = read_json(path)
    try:
        return [_paragraph(one) for article in document["data"] for one in article["paragraphs"]]
    except KeyError as error:
        cause = f"it lacks {error}"
    except TypeError:
        cause = "a field is empty or has the wrong type"
    raise ValueError(f"{path} is not in SQuAD's format: {cause}")


def _column(cell: str) -> str:
    return cell.strip().casefold().removesuffix("s")


def _rows(
    path: Path, text: str, delimiter: str, header_line: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Those under the header, if its line is known. There a stray quote must not swallow rows."""
    line = skipped = header_line or 0
    lines = itertools.islice(io.StringIO(text), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=skipped > 0)
    try:
        for row in reader:
            line = skipped + reader.line_num
            yield line, [cell.strip() for cell in row]
    except csv.Error as error:
        raise ValueError(
            f"{path}, line {line + 1}: {error}; a cell that begins with a quote must end with one, "
            "and have each quote inside it doubled"
        ) from None


def _find_header(path: Path, text: str) -> tuple[int, list[str], str]:
    """The widest row that names a question column, since a title may do so too."""
    headers = [
        (line, names, delimiter)
        for delimiter in _DELIMITERS
        for line, row in _rows(path, text, delimiter)
        if "question" in (names := list(map(_column, row)))
    ]
    if not headers:
        raise ValueError(f"{path} has no column named question; begin it with: question,answer")
    return max(headers, key=lambda header: ("answer" in header[1], sum(map(bool, header[1]))))


def _from_table(path: Path, text: str) -> list[Question]:
    first, names, delimiter = _find_header(path, text)
    questions = []
    for line, row in _rows(path, text, delimiter, first):
        is_blank = not any(map(str.isalnum, "".join(row)))  # Or a rule, or a code fence.
        if is_blank or list(map(_column, row)) == names:
            continue
        if any(row[len(names) :]):
            raise ValueError(
                f"{path}, line {line}: it has {len(row)} cells, but the header has {len(names)}; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        cells = [(name, cell) for name, cell in zip(names, row, strict=False) if cell]
        if not (asked := dict(cells).get("question")):
            raise ValueError(f"{path}, line {line}: its question is empty")
        questions.append(Question(_KIND, asked, [[c] for name, c in cells if name == "answer"]))
    if not questions:
        raise ValueError(f"{path} has no questions under its header")
    return questions


def _json_values(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each value with the line that it starts on. Numbers stay as they are spelled."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_VALUES.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(
                f"{path}, line {line}: it is not JSON ({error}); write each line as "
                '{"question": "...", "answer": "..."}'
            ) from None
        yield line, value


def _from_record(place: str, record: Any) -> Question:
    fields = record.items() if isinstance(record, dict) else ()
    asked = next((value for name, value in fields if _column(name) == "question"), None)
    if not isinstance(asked, str) or not asked.strip():
        raise ValueError(f'{place}: it has no question; write it as {{"question": "..."}}')
    answers = []
    for value in (value for name, value in fields if _column(name) == "answer"):
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, dict | list):
                raise ValueError(f"{place}: its answer must be text, a number or a list of those")
            if one is not None and (answer := str(one).strip()):
                answers.append([answer])
    return Question(_KIND, asked.strip(), answers)


def _from_json(path: Path, text: str) -> list[Question]:
    questions = []
    for line, value in _json_values(path, text):
        if isinstance(value, list):
            questions += [_from_record(f"{path}, item {i}", one) for i, one in enumerate(value, 1)]
        else:
            questions.append(_from_record(f"{path}, line {line}", value))
    if not questions:
        raise ValueError(f"{path} has no questions")
    return questions


def read_questions(path: Path) -> list[Question]:
    """From the columns or keys `question` and `answer`. Each further answer is also right."""
    text = read_text(path)
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    return (_from_json if is_json else _from_table)(path, text)
