"""A result as one HTML page that needs no other file."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvrouter.errors import InputError
from kvrouter_loadtest.output import Part, Plot, Table

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; }
p { white-space: pre-wrap; }
table { border-collapse: collapse; margin: 1em 0; font-variant-numeric: tabular-nums; }
caption { font-weight: bold; text-align: left; }
th, td { border-bottom: 1px solid #ddd; padding: .2em .8em; text-align: right; }
th:first-child, td:first-child { text-align: left; }
svg { max-width: 100%; height: auto; }
"""


def write_report(path: Path, title: str, parts: Sequence[Part]) -> None:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    page = f'<!doctype html><html lang="en">{head}<h1>{escape(title)}</h1>{"".join(map(_html, parts))}</html>'
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def _html(part: Part) -> str:
    if isinstance(part, Plot):
        return _svg(part)
    if isinstance(part, Table):
        rows = _row("th", part.headings) + "".join(_row("td", row) for row in part.rows)
        return f"<table><caption>{escape(part.title)}</caption>{rows}</table>"
    return f"<p>{escape(part)}</p>"


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _svg(plot: Plot) -> str:
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure = Figure(figsize=(5.6, 3.6), layout="constrained")
        axes = figure.subplots()
        for name, points in plot.series.items():
            marker = "o" if len(points) <= 30 else ""
            axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, markersize=3, label=name)
        axes.set(title=plot.title, xlabel=plot.x_label, ylabel=plot.y_label)
        for log, set_scale, axis in (
            (plot.log_x, axes.set_xscale, axes.xaxis),
            (plot.log_y, axes.set_yscale, axes.yaxis),
        ):
            if log:
                set_scale("log")
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        axes.grid(alpha=0.3)
        if len(plot.series) > 1:
            axes.legend(fontsize="small")
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
