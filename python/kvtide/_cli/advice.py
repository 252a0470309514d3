"""What `kvtide tune` prints."""

import json
import math
from collections.abc import Mapping
from typing import Any

from kvtide._cli.display import format_duration
from kvtide._core import format_bytes
from kvtide._eval.search import FEWEST_QUESTIONS, SHARES, Advice, Row

_COLUMNS = "{:<12}{:>7}{:>9}  {:<19}{:>6}  {:<9}{:<9}{:>6}"
HEADER = _COLUMNS.format("budget", "memory", "KL", "95% interval", "same", "verdict", "how", "left")
_HALF_WIDTH, _COLUMNS_A_DECADE = 24, 12


def _name(row: Row) -> str:
    return f"{row.share}%{' backed' * row.backed}"


def _interval(row: Row) -> str:
    return f"{row.kl_low:.2g} to {row.kl_high:.2g}"


def table_row(row: Row, tolerance: float, seconds_left: float) -> str:
    return _COLUMNS.format(
        _name(row),
        f"{row.memory_share:.1f}%",
        f"{row.kl:.2g}",
        _interval(row),
        f"{row.same}/{row.asked}",
        row.verdict(tolerance),
        "live" if row.live else "estimate",
        format_duration(seconds_left),
    )


def chart(advice: Advice) -> str:
    """Each budget's interval on a logarithmic axis, with the tolerance in the middle."""

    def column(kl: float) -> int:
        decades = math.log10(max(kl, 1e-30) / advice.tolerance)
        return _HALF_WIDTH + max(-_HALF_WIDTH, min(_HALF_WIDTH, round(decades * _COLUMNS_A_DECADE)))

    decades = _HALF_WIDTH // _COLUMNS_A_DECADE
    ticks = (f"{advice.tolerance * 10**power:.3g}" for power in range(-decades, decades + 1))
    lines = [f"{'KL':<12}" + "".join(tick.ljust(_COLUMNS_A_DECADE) for tick in ticks)]
    for row in (*advice.latest(backed=False), *advice.latest(backed=True)):
        cells = [" "] * (2 * _HALF_WIDTH + 1)
        for at in range(column(row.kl_low), column(row.kl_high) + 1):
            cells[at] = "-"
        cells[_HALF_WIDTH] = "|"
        cells[column(row.kl)] = "*" if row.live else "o"
        lines.append(f"{_name(row):<12}{''.join(cells)}")
    lines.append("* is live, o is an estimate, and | is the tolerance.")
    return "\n".join(line.rstrip() for line in lines)


def _literal(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def code(row: Row, keywords: Mapping[str, Any]) -> str:
    given = {"budget": f"{row.share}%", **keywords}
    pairs = (f"{name}={_literal(value)}" for name, value in given.items() if value is not None)
    return f"cache = TideCache(model, {', '.join(pairs)})"


def working_space(advice: Advice) -> str:
    rows = filter(None, (advice.plain, advice.backed))
    sizes = (f"{format_bytes(row.scratch_bytes)} at {_name(row)}" for row in rows)
    return f"Working space and buffers take another {', and '.join(sizes)}."


def doubts(advice: Advice, questions: int) -> str:
    """What the sample is too small to tell, if anything."""
    if questions < FEWEST_QUESTIONS:
        return f"the sample is too small to tell: ask {FEWEST_QUESTIONS} questions, not {questions}"
    if names := " or ".join(map(_name, advice.undecided())):
        return f"the sample is too small to tell whether {names} would do"
    return ""


def _found(row: Row) -> str:
    size = format_bytes(row.memory_bytes)
    if row.backed:
        size = f"{row.memory_share:.1f}% with what the store holds in memory, {size}"
    return f"{row.share}% ({size}; KL {row.kl:.2g}, {_interval(row)})"


def conclusion(advice: Advice, questions: int, has_store: bool) -> str:
    plain, backed = advice.plain, advice.backed
    parts = [_found(plain) if plain else f"none up to {SHARES[-1]}%"]
    if backed:
        saves = "" if advice.best is backed else ", which saves no memory in all"
        parts.append(f"with a backing store, {_found(backed)}{saves}")
    elif has_store:
        parts.append(f"with a backing store, none{' smaller' * bool(plain)}")
    parts += filter(None, [doubts(advice, questions)])
    return f"Smallest budget within KL {advice.tolerance:g}: {'; '.join(parts)}."
