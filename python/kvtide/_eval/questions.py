"""A question about a passage, and what counts as its right answer."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

_NOISE = re.compile(r"\b(?:a|an|the)\b|(?<=\d),(?=\d{3})")


@dataclasses.dataclass(frozen=True)
class Question:
    """One question.

    Attributes:
        answers: A right reply holds every part of any one of these. KL is taken over the first.
            With none, whatever the stock cache replies is taken as right.
        stem: The words that the reply is made to begin with.
    """

    kind: str
    text: str
    answers: Sequence[Sequence[str]]
    stem: str = ""

    def is_answered_by(self, reply: str) -> bool:
        return any(all(_holds(reply, part) for part in parts) for parts in self.answers)


def _words(text: str) -> str:
    """Without letter case, punctuation and articles, unless those are all that it has."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return " ".join(re.findall(r"\w+", _NOISE.sub("", folded))) or folded.strip()


def _holds(reply: str, part: str) -> bool:
    # Some scripts put no space between words, so only Latin letters and digits extend one.
    pattern = rf"(?<![0-9a-z]){re.escape(_words(part))}(?![0-9a-z])"
    return re.search(pattern, _words(reply)) is not None
