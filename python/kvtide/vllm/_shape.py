"""What the scheduler knows of a request's cache, though it never holds one."""

import bisect
import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Shape:
    """Memory is counted in vLLM's blocks, each of which is an extent for each layer with keys."""

    capacities: tuple[int, ...]  # The most tokens for one block, two, and so on.
    block_tokens: int  # Those that fill a block while they are hot.
    sliding_window: int | None = None  # The shortest.
    rewind_tokens: int = 0  # How far a sliding or chunked layer can always go back.
    attention_chunks: frozenset[int] = frozenset()

    def blocks(self, tokens: int) -> int:
        """The most that a cache takes. One more than `capacities` lists holds any number."""
        return bisect.bisect_left(self.capacities, tokens) + 1

    def can_resume(self, length: int, tokens: int) -> bool:
        """Whether a checkpoint of `length` tokens suits a request that shares `tokens` of them.

        What the removed tokens displaced stays displaced. So once the budget has bound, a
        checkpoint serves only those who share half of it.
        """
        slid = self.sliding_window is not None and length > self.sliding_window
        if slid and length - tokens > self.rewind_tokens:
            return False
        reach = length - self.rewind_tokens
        if any(tokens < reach - reach % chunk for chunk in self.attention_chunks):
            return False
        return 2 * tokens >= length or self.blocks(length) <= len(self.capacities)
