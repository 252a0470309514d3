"""Finds the smallest budget within a tolerance, in few passes over the text. It needs no model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

SHARES = (3, 4, 5, 6, 8, 10, 12, 14, 17, 20, 25, 30, 40, 50, 70)  # Percent of the 16-bit cache.
# A store's index takes about 10% whatever the budget, so finer steps would save little memory.
BACKED_SHARES = (4, 8, 12, 20, 30, 50)
FEWEST_QUESTIONS = 20  # A bootstrap over fewer is too narrow to trust.
# A cache that was shrunk at the end had read its text whole, so an estimate runs a little low. One
# that a live pass then refutes costs another pass.
_ESTIMATE_MARGIN = 1.25
# With a store, a few answers lose much, for want of a page that was not recalled. A sample that has
# none of those gives too narrow an interval.
_BACKED_MARGIN = 2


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
        margin = (1 if self.live else _ESTIMATE_MARGIN) * (_BACKED_MARGIN if self.backed else 1)
        if self.kl_high * margin <= tolerance:
            return "within"
        return "over" if self.kl_low > tolerance else "unclear"


class Meter(Protocol):
    def estimate(self, share: int) -> Row: ...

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


Report = Callable[[Row, Work], None]


def _smallest_plain(
    meter: Meter, shares: Sequence[int], tolerance: float, report: Report
) -> Row | None:
    """Bisects on estimates, and then goes up from there until a live pass agrees."""
    low, high = 0, len(shares) - 1
    while low < high:
        middle = (low + high) // 2
        row = meter.estimate(shares[middle])
        low, high = (low, middle) if row.verdict(tolerance) == "within" else (middle + 1, high)
        report(row, Work(1, 1 + (high - low).bit_length()))
    for share in shares[low:]:
        row = meter.measure(share, backed=False)
        is_within = row.verdict(tolerance) == "within"
        more = int(not is_within and share != shares[-1])
        report(row, Work(more, more))
        if is_within:
            return row
    return None


def _smallest_backed(
    meter: Meter, shares: Sequence[int], tolerance: float, report: Report
) -> Row | None:
    """Bisects on live passes: with a store, an estimate is slower and can run far too low."""
    low, high, found = 0, len(shares), None
    while low < high:
        middle = (low + high) // 2
        row = meter.measure(shares[middle], backed=True)
        if row.verdict(tolerance) == "within":
            high, found = middle, row
        else:
            low = middle + 1
        passes = (high - low).bit_length()
        report(row, Work(passes, passes))
    return found


def search(
    meter: Meter,
    shares: Sequence[int],
    backed_shares: Sequence[int],
    tolerance: float,
    report: Report,
) -> Advice:
    """Tells `report` of each row, and of about how much work is left after it."""
    rows: list[Row] = []

    def note(row: Row, left: Work) -> None:
        rows.append(row)
        later = 0 if row.backed else (len(backed_shares) // 2).bit_length()
        report(row, Work(left.reads + later, left.quizzes + later))

    plain = _smallest_plain(meter, shares, tolerance, note)
    # A store is worth having only with a smaller budget.
    smaller = [share for share in backed_shares if plain is None or share < plain.share]
    return Advice(tolerance, rows, plain, _smallest_backed(meter, smaller, tolerance, note))
