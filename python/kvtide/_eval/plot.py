"""Plots quality against bytes."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvtide._eval.search import Advice
from kvtide._eval.tally import Result
from kvtide._files import check_writable, replacing


def check_path(path: Path) -> None:
    check_writable(path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")


def _point(result: Result) -> tuple[float, float, float, int]:
    """KL, its interval, and the right answers: of the questions, if any were asked."""
    if asked := result.questions:
        return asked.kl, asked.kl_low, asked.kl_high, asked.kept
    return result.kl, result.kl_low, result.kl_high, result.facts_recalled


def plot(stock: Result, results: Sequence[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    error, facts = figure.subplots(1, 2, sharex=True)
    for policy in dict.fromkeys(result.policy for result in results):
        own = sorted((r for r in results if r.policy == policy), key=lambda r: r.peak_bytes)
        shares = [100 * r.peak_bytes / stock.peak_bytes for r in own]
        kl, low, high, right = zip(*map(_point, own), strict=True)
        (line,) = error.plot(shares, kl, marker="o", label=policy)
        error.vlines(shares, low, high, line.get_color())
        facts.plot(shares, right, marker="o", label=policy)
    facts.axhline(_point(stock)[3], color="gray", linestyle="--", label="stock cache")
    if all(_point(result)[0] > 0 for result in results):
        error.set_yscale("log")
    if stock.questions:
        error.set_ylabel("KL on answers, from the stock cache")
        facts.set_ylabel("right answers kept")
    else:
        error.set_ylabel("KL from the stock cache (lower is better)")
        facts.set_ylabel(f"planted facts recalled, of {stock.facts_asked}")
    facts.set_ylim(bottom=0)
    facts.legend()
    for axes in (error, facts):
        axes.set_xlabel("peak bytes, % of the 16-bit cache")
        axes.set_xlim(left=0)
        axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)


def plot_search(advice: Advice, title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots()
    for backed, label in ((False, "no backing store"), (True, "backing store, index counted")):
        if not (rows := advice.latest(backed)):
            continue
        shares = [row.memory_share for row in rows]
        (line,) = axes.plot(shares, [row.kl for row in rows], label=label)
        color = line.get_color()
        for share, row in zip(shares, rows, strict=True):
            axes.vlines(share, row.kl_low, row.kl_high, color)
            axes.plot(share, row.kl, "o", color=color, mfc=color if row.live else "white")
            beside = (-26, -12) if backed else (5, 5)
            axes.annotate(
                f"{row.share}%", (share, row.kl), beside, textcoords="offset points", color=color
            )
    axes.axhline(advice.tolerance, color="gray", linestyle="--", label="tolerance")
    axes.set_yscale("log")
    axes.set_xlim(left=0)
    axes.set_xlabel("memory, % of the 16-bit cache (labels are budgets; hollow is an estimate)")
    axes.set_ylabel("KL on answers, from the stock cache")
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as partial:
        figure.savefig(partial, dpi=130)
