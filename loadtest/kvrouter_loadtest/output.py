"""A command's result, as tables on the terminal, as JSON, or as a page. Progress goes to stderr."""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from rich import box, table
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text


@dataclass(frozen=True)
class Table:
    """The first column names the row; the others hold figures."""

    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""


@dataclass(frozen=True)
class Plot:
    """Lines through (x, y) points. Only a page shows it."""

    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    log_x: bool = False
    log_y: bool = False


# A string is a paragraph.
Part = str | Table | Plot


def emit(args: argparse.Namespace, title: str, data: object, parts: Sequence[Part]) -> None:
    """In JSON, times are seconds, shares are fractions, and a figure that does not exist is null."""
    try:
        if args.json:
            print(msgspec.json.format(msgspec.json.encode(data)).decode(), flush=True)
        else:
            _print(parts)
    finally:
        if path := getattr(args, "report", None):
            from kvrouter_loadtest.report import write_report

            write_report(path, title, parts)
            warn(f"Wrote {path}", style="")


def warn(message: str, style: str = "yellow") -> None:
    Console(stderr=True).print(Text(message, style), soft_wrap=True)


def progress() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def milliseconds(seconds: float) -> str:
    if math.isnan(seconds):
        return "-"
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f} ms"


def _print(parts: Sequence[Part]) -> None:
    # A pipe has no width, and figures must not be cut to fit one.
    console = Console(highlight=False, width=None if Console().is_terminal else 1000)
    for part in parts:
        if isinstance(part, str):
            console.print(Text(part), soft_wrap=True)
        elif isinstance(part, Table):
            grid = table.Table(title=Text(part.title, "bold"), title_justify="left", box=box.SIMPLE_HEAD)
            for number, heading in enumerate(part.headings):
                grid.add_column(Text(heading), justify="right" if number else "left", overflow="fold")
            for row in part.rows:
                grid.add_row(*map(Text, row))
            console.print(grid)
