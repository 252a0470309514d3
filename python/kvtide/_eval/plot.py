"""Plots quality against bytes."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from kvtide._eval.tally import Result
from kvtide._files import check_writable, replacing


def check_path(path: Path) -> None:
    check_writable(path)
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot plot to {path}: end the name in .png, .svg or .pdf")


def plot(stock: Result, results: Sequence[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    error, facts = figure.subplots(1, 2, sharex=True)
    for policy in dict.fromkeys(result.policy for result in results):
        own = sorted((r for r in results if r.policy == policy), key=lambda r: r.peak_bytes)
        shares = [100 * r.peak_bytes / stock.peak_bytes for r in own]
        (line,) = error.plot(shares, [r.kl for r in own], marker="o", label=policy)
        error.vlines(shares, [r.kl_low for r in own], [r.kl_high for r in own], line.get_color())
        facts.plot(shares, [r.facts_recalled for r in own], marker="o", label=policy)
    facts.axhline(stock.facts_recalled, color="gray", linestyle="--", label="stock cache")
    if all(result.kl > 0 for result in results):
        error.set_yscale("log")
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
