"""Cuts test passages from a user's texts, and plants facts in them."""

import dataclasses
import random
from collections.abc import Callable, Sequence

from kvtide._eval.questions import Question

_WORDS = """acorn anchor basalt beacon birch canyon cedar clover cobalt coral delta ember fern flint
garnet hazel heron indigo juniper kestrel lagoon lichen marble nectar olive orchid pebble quartz
raven sparrow thistle willow"""
NAMES = _WORDS.split()
QUESTION_TOKENS = 24  # Enough for one question, with any tokenizer tried.

Encode = Callable[[str], list[int]]


@dataclasses.dataclass(frozen=True)
class Passage:
    """A context, and the questions that follow it.

    Attributes:
        questions: Each planted sentence again, in another order.
        answers: For each fact, the tokens of its code, as a range of `questions`.
        asked: Each of these goes to a fork that has read only the context.
    """

    context: list[int]
    questions: list[int] = dataclasses.field(default_factory=list)
    answers: list[range] = dataclasses.field(default_factory=list)
    asked: list[Question] = dataclasses.field(default_factory=list)


def cut(texts: Sequence[list[int]], count: int, tokens: int) -> list[list[int]]:
    """Up to `count` runs of `tokens` that do not overlap, shared among the texts and spread out."""
    shares = [0] * len(texts)
    for _ in range(count):
        roomy = [i for i, text in enumerate(texts) if (shares[i] + 1) * tokens <= len(text)]
        if roomy:
            shares[min(roomy, key=shares.__getitem__)] += 1
    runs = []
    for text, share in zip(texts, shares, strict=True):
        for i in range(share):
            start = (2 * i + 1) * len(text) // (2 * share) - (tokens + 1) // 2
            runs.append(text[max(0, start) :][:tokens])
    return runs


def pack(parts: Sequence[Passage], start: list[int], tokens: int) -> list[Passage]:
    """Joins parts into passages of exactly `tokens`, and leaves out those with no question.

    The end of the first part that does not fit fills what room is left, at the front.
    """
    passages, body, asked = [], list[int](), list[Question]()
    for part in parts:
        room = tokens - len(start) - len(body)
        if len(part.context) <= room:
            body, asked = body + part.context, asked + part.asked
        if len(part.context) >= room:
            filler = part.context[-room:] if len(part.context) > room else []
            passages.append(Passage(start + filler + body, asked=asked))
            body, asked = [], []
    return [passage for passage in passages if passage.asked]


def overwrite(
    context: list[int], start: int, stride: int, line: list[int], generator: random.Random
) -> bool:
    """Puts a line somewhere in `stride` tokens of the context, if it fits."""
    margin = (stride - len(line)) // 8
    if margin < 1:
        return False
    at = start + generator.randint(margin, stride - len(line) - margin)
    context[at : at + len(line)] = line
    return True


def plant(
    text: list[int], facts: int, scored: int, encode: Encode, generator: random.Random
) -> Passage:
    """Overwrites parts of the text with six-digit codes, all before its last `scored` tokens."""
    context = list(text)
    stride = (len(text) - scored) // max(1, facts)
    planted = []
    for i, name in enumerate(generator.sample(NAMES, facts)):
        stem, code = f"\nThe secret code for {name} is ", str(generator.randrange(10**5, 10**6))
        if not overwrite(context, i * stride, stride, encode(f"{stem}{code}.\n"), generator):
            raise ValueError(
                f"{facts} facts do not fit in a passage of {len(text)} tokens, of which {scored} "
                "are scored; lower --facts or raise --tokens"
            )
        planted.append((stem, code))

    questions: list[int] = []
    answers = []
    for stem, code in generator.sample(planted, facts):
        asked = encode(stem + code)
        # The stem's last token may merge with the code, and is then part of the answer.
        given = sum(a == b for a, b in zip(encode(stem), asked, strict=False))
        answers.append(range(len(questions) + given, len(questions) + len(asked)))
        questions += asked + encode(".")
    return Passage(context, questions, answers)
