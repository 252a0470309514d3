"""Comparing sequences of token ids."""

from collections.abc import Sequence


def common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """The length of their longest common prefix."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
