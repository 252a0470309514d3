"""The memory that running requests have been promised.

Checkpoints are not counted, since a worker drops them when it needs room. What forks share is an
estimate; where it proves too hopeful, a step fails for one request, which then runs again.
"""

import dataclasses

from kvtide.vllm._shape import Shape

# A fork copies the pages that are still open, and soon codes the recent ones anew.
_FORK_BLOCKS = 3


@dataclasses.dataclass
class _Family:
    """The requests that started from one checkpoint."""

    checkpoint: int | None
    shared: int = 0  # The blocks of the longest prefix that one of them took.
    own: int = 0  # What they have added to it.
    apart: int = 0  # What they would take if they shared nothing.

    @property
    def blocks(self) -> int:
        return min(self.apart, self.shared + self.own)


@dataclasses.dataclass
class _Claim:
    family: _Family
    shared_tokens: int
    own: int = 0
    apart: int = 0


class Ledger:
    def __init__(self, shape: Shape, blocks: int) -> None:
        self._shape = shape
        self._blocks = blocks
        self._used = 0
        self._claims: dict[str, _Claim] = {}
        self._families: dict[int | None, _Family] = {}

    def __contains__(self, request: str) -> bool:
        return request in self._claims

    def __len__(self) -> int:
        return len(self._claims)

    @property
    def usage(self) -> float:
        return self._used / self._blocks

    def admit(
        self, request: str, tokens: int, checkpoint: int | None, shared_tokens: int, spare: int = 0
    ) -> bool:
        """Promises room for `tokens`, if that leaves `spare` blocks."""
        family = self._families.setdefault(checkpoint, _Family(checkpoint))
        self._claims[request] = _Claim(family, 0 if checkpoint is None else shared_tokens)
        if self.grow(request, tokens, spare):
            return True
        self.release(request)
        return False

    def grow(self, request: str, tokens: int, spare: int = 0) -> bool:
        claim = self._claims[request]
        family = claim.family
        apart = own = max(claim.apart, self._shape.blocks(tokens))
        shared = family.shared
        if claim.shared_tokens:
            # Under a full budget, room for a new page is made by coding a shared one anew.
            added = 2 * (tokens - claim.shared_tokens) // self._shape.block_tokens
            own = max(claim.own, min(apart, _FORK_BLOCKS + added))
            shared = max(shared, self._shape.blocks(claim.shared_tokens))
        after = (shared, family.own + own - claim.own, family.apart + apart - claim.apart)
        used = self._used - family.blocks + _Family(None, *after).blocks
        if used > self._blocks - spare:
            return False
        self._used, claim.own, claim.apart = used, own, apart
        family.shared, family.own, family.apart = after
        return True

    def release(self, request: str) -> None:
        if (claim := self._claims.pop(request, None)) is None:
            return
        family = claim.family
        self._used -= family.blocks
        family.own -= claim.own
        family.apart -= claim.apart
        self._used += family.blocks
        if family.apart == 0:
            del self._families[family.checkpoint]
