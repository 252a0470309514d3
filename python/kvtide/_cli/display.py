"""Tables on standard output, and progress on standard error."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> None:
    """The first `left` columns hold text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(Text(title), justify="left" if column < left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=None if sys.stdout.isatty() else 160)
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def format_duration(seconds: float) -> str:
    """As minutes and seconds, such as 2:05."""
    return "{}:{:02}".format(*divmod(round(seconds), 60))


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each amount done. Only a terminal shows anything."""
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


@contextlib.contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """As `progress_bar`, and a log gets a line for each quarter."""
    is_log = not Console(stderr=True).is_terminal
    with progress_bar(label, total) as advance_bar:
        done = 0

        def advance(amount: int) -> None:
            nonlocal done
            done += amount
            advance_bar(amount)
            if is_log and 4 * done // total > 4 * (done - amount) // total:
                print(f"{label}: {100 * done // total}%", file=sys.stderr, flush=True)

        yield advance
