"""Finds the smallest budget within a tolerance, in few passes over the text. It needs no model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

SHARES = (3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 25, 30, 40, 50, 70)  # Percent of the 16-bit cache.
FEWEST_QUESTIONS = 20  # A bootstrap over fewer is too narrow to trust.
# A cache that was shrunk at the end had read its text whole, so an estimate runs a little low. One
# that a live pass then refutes costs another pass.
_ESTIMATE_MARGIN = 1.25


@dataclasses.dataclass(frozen=True)
class Row:
    """What one budget did to the answers.

    Attributes:
        live: Whether the cache read the text under this budget. If not, the row is an estimate.
        memory_bytes: The budget, and what a backing store holds in memory beyond it.
        scratch_bytes: Working space beyond that, which a store's buffers enlarge.
        kl: The mean over the answers' tokens, with a 95% interval.
        same: Of the `asked` answers, those in which every first choice was the stock cache's.
    """

    share: int
    backed: bool
    live: bool
    budget_bytes: int
    index_bytes: int
    backing_bytes: int
    memory_bytes: int
    scratch_bytes: int
    kl: float
    kl_low: float
    kl_high: float
    asked: int
    same: int

    @property
    def memory_share(self) -> float:
        return self.share * self.memory_bytes / self.budget_bytes

    def verdict(self, tolerance: float) -> str:
        if self.kl_high * (1 if self.live else _ESTIMATE_MARGIN) <= tolerance:
            return "within"
        return "over" if self.kl_low > tolerance else "unclear"


class Meter(Protocol):
    def estimate(self, share: int, backed: bool) -> Row: ...

    def measure(self, share: int, backed: bool) -> Row: ...


@dataclasses.dataclass(frozen=True)
class Work:
    """Passes over the text, and over the questions."""

    reads: int
    quizzes: int


@dataclasses.dataclass(frozen=True)
class Advice:
    """`plain` and `backed` are live rows within the tolerance, or None if none was found."""

    tolerance: float
    rows: list[Row]
    plain: Row | None
    backed: Row | None

    @property
    def best(self) -> Row | None:
        """The one that takes less memory, working space included."""
        found = [row for row in (self.plain, self.backed) if row]
        return min(found, key=lambda row: row.memory_bytes + row.scratch_bytes, default=None)

    def latest(self, backed: bool) -> list[Row]:
        """One side's rows by share. A live row replaces the estimate that came before it."""
        by_share = {row.share: row for row in self.rows if row.backed == backed}
        return [by_share[share] for share in sorted(by_share)]

    def undecided(self) -> list[Row]:
        """For each side, the smallest budget below the advised one that may be enough too."""
        found = []
        for backed, advised in ((False, self.plain), (True, self.backed)):
            found += [
                row
                for row in self.latest(backed)
                if row.kl <= self.tolerance
                and row.verdict(self.tolerance) == "unclear"
                and (advised is None or row.share < advised.share)
            ][:1]
        return found


def _smallest(
    meter: Meter,
    shares: Sequence[int],
    backed: bool,
    tolerance: float,
    report: Callable[[Row, Work], None],
) -> Row | None:
    """Bisects on estimates, and then goes up from there until a live pass agrees."""
    low, high = 0, len(shares) - 1
    while low < high:
        middle = (low + high) // 2
        row = meter.estimate(shares[middle], backed)
        low, high = (low, middle) if row.verdict(tolerance) == "within" else (middle + 1, high)
        report(row, Work(1, 1 + (high - low).bit_length()))
    for share in shares[low:]:
        row = meter.measure(share, backed)
        is_within = row.verdict(tolerance) == "within"
        more = int(not is_within and share != shares[-1])
        report(row, Work(more, more))
        if is_within:
            return row
    return None


def search(
    meter: Meter,
    shares: Sequence[int],
    backed_shares: Sequence[int],
    tolerance: float,
    report: Callable[[Row, Work], None],
) -> Advice:
    """Tells `report` of each row, and of about how much work is left after it."""
    rows: list[Row] = []

    def note(row: Row, left: Work) -> None:
        rows.append(row)
        if backed_shares and not row.backed:
            left = Work(left.reads + 2, left.quizzes + len(backed_shares).bit_length())
        report(row, left)

    plain = _smallest(meter, shares, False, tolerance, note)
    # A store is worth having only with a smaller budget.
    smaller = [share for share in backed_shares if plain is None or share < plain.share]
    return Advice(tolerance, rows, plain, _smallest(meter, smaller, True, tolerance, note))
