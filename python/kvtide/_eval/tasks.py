"""Makes up questions of RULER's kinds (Hsieh et al., 2024), and hides their facts in a text."""

import dataclasses
import random
import string
from collections.abc import Callable, Sequence

from kvtide._eval.passages import NAMES, Encode, Passage, overwrite
from kvtide._eval.questions import Question


@dataclasses.dataclass
class Task:
    """Its `lines` go into the text in this order."""

    lines: list[str]
    questions: list[Question]


def _numbers(generator: random.Random, count: int) -> list[str]:
    return [str(number) for number in generator.sample(range(10**5, 10**6), count)]


def _several_keys(generator: random.Random) -> Task:
    task = Task([], [])
    for name, number in zip(generator.sample(NAMES, 8), _numbers(generator, 8), strict=True):
        stem = f"The order number for {name} is"
        task.lines.append(f"{stem} {number}.")
        asked = f"What is the order number for {name}?"
        task.questions.append(Question("keys", asked, [[number]], stem))
    return task


def _several_values(generator: random.Random) -> Task:
    names, numbers = generator.sample(NAMES, 2), _numbers(generator, 6)
    return Task(
        [f"One ticket of team {names[i % 2]} is {number}." for i, number in enumerate(numbers)],
        [
            Question(
                "values",
                f"What are all the tickets of team {name}?",
                [numbers[i::2]],
                f"The three tickets of team {name} are",
            )
            for i, name in enumerate(names)
        ],
    )


def _variable_tracking(generator: random.Random) -> Task:
    values = _numbers(generator, 2)
    names = ["".join(generator.sample(string.ascii_uppercase, 4)) for _ in range(6)]
    sources = [*values, *(f"VAR {name}" for name in names)]
    return Task(
        [f"VAR {name} = {source}" for name, source in zip(names, sources, strict=False)],
        [
            Question(
                "variables",
                f"Which variables are assigned the value {value}, directly or through others?",
                [names[i::2]],
                f"The three variables that have the value {value} are",
            )
            for i, value in enumerate(values)
        ],
    )


def _common_words(generator: random.Random) -> Task:
    words = generator.sample(NAMES, 21)
    common, rare = words[:3], words[3:]
    lists = [generator.sample(common + rare[i::6], 6) for i in range(6)]
    asked = "Which three words appear most often in the word lists?"
    return Task(
        [f"Word list {i}: {', '.join(listed)}." for i, listed in enumerate(lists, 1)],
        [Question("words", asked, [common], "The three most common words in the lists are")],
    )


KINDS: dict[str, Callable[[random.Random], Task]] = {
    "keys": _several_keys,
    "values": _several_values,
    "variables": _variable_tracking,
    "words": _common_words,
}


def hide(
    text: list[int], kinds: Sequence[str], scored: int, encode: Encode, generator: random.Random
) -> Passage:
    """Overwrites parts of the text, all before its last `scored` tokens."""
    tasks = [KINDS[kind](generator) for kind in kinds]
    turns = [lines for task in tasks for lines in [iter(task.lines)] * len(task.lines)]
    generator.shuffle(turns)
    context, stride = list(text), (len(text) - scored) // len(turns)
    for i, lines in enumerate(turns):
        if not overwrite(context, i * stride, stride, encode(f"\n{next(lines)}\n"), generator):
            raise ValueError(
                f"the {len(turns)} lines of --ask do not fit in a passage of {len(text)} tokens, "
                f"of which {scored} are scored; ask fewer kinds or raise --tokens"
            )
    return Passage(context, asked=[question for task in tasks for question in task.questions])
