"""The beginnings of requests, and an index that finds the checkpoints that share one."""

import array
import bisect
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from kvtide._tokens import common_length


@dataclasses.dataclass(frozen=True)
class Prefix:
    """vLLM's hash of a block covers all before it, with the salt, the LoRA adapter and images."""

    length: int
    hashes: list[bytes]
    block_tokens: int
    tokens: Sequence[int]  # Empty if their ids do not tell all, as with images.

    @classmethod
    def of(cls, request: Any, length: int, block_tokens: int) -> "Prefix":
        plain = not request.mm_features and request.prompt_embeds is None
        tokens = array.array("i", request.all_token_ids[:length] if plain else ())
        return cls(length, request.block_hashes[: length // block_tokens], block_tokens, tokens)

    def common(self, other: "Prefix") -> int:
        """The tokens that the two share; none unless they share a whole block."""
        depths = range(min(len(self.hashes), len(other.hashes)))
        blocks = bisect.bisect(depths, False, key=lambda i: self.hashes[i] != other.hashes[i])
        return self.common_after(blocks, other) if blocks else 0

    def common_after(self, blocks: int, other: "Prefix") -> int:
        """The same where they share so many blocks, looking only at the next."""
        span = slice(blocks * self.block_tokens, (blocks + 1) * self.block_tokens)
        return blocks * self.block_tokens + common_length(self.tokens[span], other.tokens[span])


class PrefixIndex:
    """Checkpoints, by number."""

    def __init__(self) -> None:
        self.prefixes: dict[int, Prefix] = {}
        self._by_hash: dict[bytes, list[int]] = {}

    def add(self, checkpoint: int, prefix: Prefix) -> None:
        self.prefixes[checkpoint] = prefix
        for block in prefix.hashes:
            self._by_hash.setdefault(block, []).append(checkpoint)

    def remove(self, checkpoint: int) -> None:
        for block in self.prefixes.pop(checkpoint).hashes:
            self._by_hash[block].remove(checkpoint)
            if not self._by_hash[block]:
                del self._by_hash[block]

    def equal_to(self, prefix: Prefix) -> list[int]:
        candidates = self._by_hash.get(prefix.hashes[-1], []) if prefix.hashes else []
        return [number for number in candidates if self.prefixes[number] == prefix]

    def relatives(self, prefix: Prefix, limit: int) -> Iterator[tuple[int, int]]:
        """Checkpoints, each with the tokens that it shares, up to `limit`.

        Those that share most come first, and of those the shortest, which has displaced least.
        """
        depths = range(min(len(prefix.hashes), limit // prefix.block_tokens))
        deepest = bisect.bisect(depths, False, key=lambda i: prefix.hashes[i] not in self._by_hash)
        seen: set[int] = set()
        for blocks in range(deepest, 0, -1):
            group = self._by_hash[prefix.hashes[blocks - 1]]
            if len(group) == len(seen):
                continue
            found = [
                (number, min(limit, prefix.common_after(blocks, self.prefixes[number])))
                for number in group
                if number not in seen
            ]
            yield from sorted(found, key=lambda one: (-one[1], self.prefixes[one[0]].length))
            seen.update(group)
