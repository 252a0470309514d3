"""The passages that `kvtide eval` is asked to read, and their questions."""

import argparse
import dataclasses
import random
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kvtide._cli import arguments as shared
from kvtide._eval.passages import NAMES, QUESTION_TOKENS, Passage, cut, pack, plant
from kvtide._eval.question_files import Paragraph, is_squad, read_questions, read_squad
from kvtide._eval.questions import Question
from kvtide._eval.tasks import KINDS, hide
from kvtide._text import read_text

if TYPE_CHECKING:
    from kvtide.hf._runner import Runner

_TOKENS, _PASSAGES, _FACTS = 4096, 2, 8
_ROOM_TO_ASK = 128  # By default a passage leaves the model this many positions for a question.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    texts = parser.add_argument("texts", metavar="text", type=Path, nargs="+", help="text files")
    texts.required = False  # With nargs="*", none could follow a flag.
    group = parser.add_argument_group("what to read and ask")
    group.add_argument(
        "--questions",
        type=Path,
        help="CSV or JSON Lines with question and answer, about the one text; "
        "or SQuAD's .json in place of a text",
    )
    group.add_argument(
        "--ask",
        type=shared.comma_list,
        help=f"make questions up: all, or some of {','.join(KINDS)}",
    )
    for flag, least, help_text in (
        ("--tokens", 2, f"in a passage (default: {_TOKENS}, or what the model and texts allow)"),
        ("--passages", 1, f"passages to cut from the texts (default: {_PASSAGES})"),
        ("--skip", 0, "passages to pass over first, such as those that were tuned on"),
        ("--most-questions", 1, "for each passage, drawn at random (default: all)"),
        ("--facts", 0, f"facts to plant in each passage (default: {_FACTS}; none with questions)"),
    ):
        group.add_argument(flag, type=shared.at_least(least), help=help_text)
    group.add_argument(
        "--seed", type=shared.at_least(0), default=0, help="for facts and questions (default: 0)"
    )


def _refuse(arguments: argparse.Namespace, names: str, cause: str) -> None:
    for name in names.split():
        if getattr(arguments, name):
            raise ValueError(f"{cause}; leave out --{name.replace('_', '-')}")


def _kinds(asked: list[str]) -> list[str]:
    kinds = [kind.lower() for kind in asked]
    if unknown := [kind for kind in kinds if kind not in (*KINDS, "all")]:
        raise ValueError(f"--ask has {unknown[0]!r}, but the kinds are all, {', '.join(KINDS)}")
    return [kind for kind in KINDS if kind in kinds or "all" in kinds]


def read_own_questions(path: Path) -> list[Question]:
    """Tells of missing answers, as the cause may be a column with another name."""
    questions = read_questions(path)
    if missing := sum(not question.answers for question in questions):
        print(
            f"kvtide: {missing} of the {len(questions)} questions in {path} have nothing under "
            "'answer'; the stock cache's reply is taken as right",
            file=sys.stderr,
        )
    return questions


def read_sources(arguments: argparse.Namespace) -> list[Paragraph]:
    """Checks these arguments, fills in their defaults and reads the files, with no model."""
    if arguments.questions or arguments.ask:
        _refuse(arguments, "facts turns", "questions are asked of a whole, finished passage")
        arguments.facts = 0
    else:
        _refuse(arguments, "most_questions", "there is neither --questions nor --ask")
    arguments.facts = _FACTS if arguments.facts is None else arguments.facts
    if arguments.facts > len(NAMES):
        raise ValueError(f"--facts is {arguments.facts}, but a passage takes at most {len(NAMES)}")
    if arguments.questions is None:
        arguments.ask = _kinds(arguments.ask or [])
        if not arguments.texts:
            raise ValueError("give a text file, or --questions with a .json in SQuAD's format")
        return [Paragraph(read_text(path), []) for path in arguments.texts]
    _refuse(arguments, "ask", "--questions gives the questions")
    if is_squad(arguments.questions):
        if arguments.texts:
            raise ValueError(
                f"{arguments.questions} has no key named question, so it is taken as SQuAD's "
                "format, which has its own paragraphs; leave out the texts"
            )
        return read_squad(arguments.questions)
    _refuse(arguments, "tokens passages skip", "a table's questions are about the whole text")
    if len(arguments.texts) != 1:
        raise ValueError(f"a table of questions goes with one text, not {len(arguments.texts)}")
    text = read_text(arguments.texts[0]).strip()
    return [Paragraph(text, read_own_questions(arguments.questions))]


def _length(runner: "Runner", longest: int, arguments: argparse.Namespace) -> int:
    asks = arguments.questions or arguments.ask
    after = max(_ROOM_TO_ASK if asks else arguments.facts * QUESTION_TOKENS, arguments.free_tokens)
    room = (runner.context_tokens or sys.maxsize) - after
    tokens: int = arguments.tokens or min(_TOKENS, longest, room)
    runner.check_length(tokens + after, "lower --tokens" + ("" if asks else " or --facts"))
    if tokens > longest:
        raise ValueError(
            f"a passage is {tokens} tokens, but the longest text has {longest}; "
            "give a longer text or lower --tokens"
        )
    return tokens


def _check_scored(tokens: int, arguments: argparse.Namespace) -> None:
    if arguments.scored >= tokens:
        raise ValueError(
            f"--scored is {arguments.scored}, but a passage is only {tokens} tokens; "
            "lower it, or use longer passages"
        )


def _from_texts(
    runner: "Runner", texts: list[Paragraph], count: int, arguments: argparse.Namespace
) -> list[Passage]:
    start = runner.chat_frame()[0] if arguments.ask else runner.start_tokens()
    encoded = [runner.encode(source.text) for source in texts]
    tokens = _length(runner, len(start) + max(map(len, encoded)), arguments)
    _check_scored(tokens, arguments)
    runs = [start + run for run in cut(encoded, count, max(1, tokens - len(start)))]
    generator = random.Random(arguments.seed)
    if arguments.ask:
        return [hide(r, arguments.ask, arguments.scored, runner.encode, generator) for r in runs]
    return [plant(r, arguments.facts, arguments.scored, runner.encode, generator) for r in runs]


def _from_questions(
    runner: "Runner", paragraphs: list[Paragraph], count: int, arguments: argparse.Namespace
) -> list[Passage]:
    start = runner.chat_frame()[0]
    if not arguments.texts:  # The file is SQuAD's, and has its own paragraphs.
        parts = [Passage(runner.encode(f"{p.text}\n\n"), asked=p.questions) for p in paragraphs]
        tokens = _length(runner, len(start) + sum(len(p.context) for p in parts), arguments)
        passages = pack(parts, start, tokens)[:count]
    else:
        (text,) = paragraphs
        passages = [Passage(start + runner.encode(text.text), asked=text.questions)]
        tokens = len(passages[0].context)
        runner.check_length(tokens + arguments.free_tokens, "shorten the text")
    _check_scored(tokens, arguments)
    return passages


def make(
    runner: "Runner", sources: list[Paragraph], arguments: argparse.Namespace
) -> list[Passage]:
    """Passages of equal length, from what `read_sources` gave."""
    from kvtide._eval.answers import positions_for

    skipped, wanted = arguments.skip or 0, arguments.passages or _PASSAGES
    source = _from_questions if arguments.questions else _from_texts
    passages = source(runner, sources, skipped + wanted, arguments)[skipped:]
    if not passages:
        raise ValueError("the text has no room for a passage; lower --skip or change --tokens")
    if len(passages) < wanted and (arguments.passages or not arguments.questions):
        print(f"kvtide: the text has room for only {len(passages)} passages", file=sys.stderr)
    generator = random.Random(arguments.seed)
    for i, passage in enumerate(passages):
        if len(passage.asked) > (arguments.most_questions or sys.maxsize):
            asked = generator.sample(passage.asked, arguments.most_questions)
            passages[i] = dataclasses.replace(passage, asked=asked)
        for question in passages[i].asked:
            positions = len(passage.context) + positions_for(runner, question)
            runner.check_length(positions, "shorten the passage or its longest question")
    return passages
