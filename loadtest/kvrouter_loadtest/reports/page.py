"""A result as one HTML page that needs no other file."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from html import escape
from itertools import groupby

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from kvrouter_loadtest.reports.parts import Part, Plot

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1f2933; background: #f4f6f8;
  max-width: 76em; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; margin-bottom: .4em; }
h1, p, pre { white-space: pre-wrap; overflow-wrap: anywhere; }
section { display: flex; flex-wrap: wrap; gap: 1em; margin: 1em 0; }
figure, pre { background: white; border: 1px solid #dde2e7; border-radius: 8px; padding: .9em 1.1em; }
figure { flex: 1 1 auto; min-width: min(40%, 100%); margin: 0; overflow-x: auto; }
section.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28em, 100%), 1fr)); }
figcaption { font-weight: 600; margin-bottom: .4em; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .6em; text-align: right; white-space: nowrap; }
th { color: #52606d; font-weight: 500; }
td { border-top: 1px solid #e9edf0; }
th:first-child, td:first-child { text-align: left; padding-left: 0; }
svg { display: block; width: 100%; height: auto; }
"""
# Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#000000")
_DASHES = ("-", "--", ":", "-.")
_PLOT_STYLE = {
    # The browser draws the text, so any script shows, and can be searched.
    "svg.fonttype": "none",
    "svg.hashsalt": "kvrouter",
    "text.parse_math": False,
    "font.size": 9,
    "axes.grid": True,
    "grid.color": "#e9edf0",
    "axes.edgecolor": "#9aa5b1",
    "axes.labelcolor": "#52606d",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.color": "#52606d",
    "ytick.color": "#52606d",
    "legend.frameon": False,
}


def render_report(title: str, parts: Sequence[Part]) -> bytes:
    body = []
    for kind, alike in groupby(parts, type):
        html = "\n".join(map(_html, alike))
        if kind is not str:
            html = f'<section class="{kind.__name__.lower()}s">{html}</section>'
        body.append(html)
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style><h1>{escape(title)}</h1>{''.join(body)}</html>"
    )
    return page.encode(errors="replace")


def _html(part: Part) -> str:
    if isinstance(part, str):
        # Indented lines are commands.
        tag = "pre" if re.search(r"^  ", part, re.MULTILINE) else "p"
        text = escape(part.strip("\n"))
        return f"<{tag}>{text}</{tag}>"
    if isinstance(part, Plot):
        content = _svg(part)
    else:
        content = f"<table>{_row('th', part.headings)}{''.join(_row('td', row) for row in part.rows)}</table>"
    return f"<figure><figcaption>{escape(part.title)}</figcaption>{content}</figure>"


def _row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _svg(plot: Plot) -> str:
    series = {
        # A name from a file's or a flag's bytes may not be Unicode.
        name.encode(errors="replace").decode(): [
            (x, y) for x, y in points if _drawable(x, plot.log_x) and _drawable(y, plot.log_y)
        ]
        for name, points in plot.series.items()
    }
    if not any(series.values()):
        return "<p>No data.</p>"
    with style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(5.6, 3.3), layout="constrained")
        axes = figure.subplots()
        for number, points in enumerate(series.values()):
            lap, colour = divmod(number, len(_COLOURS))
            axes.plot(
                [x for x, _ in points],
                [y for _, y in points],
                color=_COLOURS[colour],
                linestyle=_DASHES[lap % len(_DASHES)],
                marker="o" if len(points) <= 30 else "",
                markersize=3.5,
            )
        _label(axes, plot)
        if len(series) > 1:
            columns = max(1, min(4, 76 // (6 + max(map(len, series)))))
            figure.set_figheight(3.1 + 0.2 * math.ceil(len(series) / columns))
            legend = figure.legend(axes.lines, ["-"] * len(series), loc="outside upper left", ncols=columns)
            # Set afterwards, since a legend drops names that start with an underscore.
            for text, name in zip(legend.get_texts(), series, strict=True):
                text.set_text(name)
        svg = io.StringIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _drawable(value: float, log: bool) -> bool:
    return math.isfinite(value) and (value > 0 or not log)


def _label(axes: Axes, plot: Plot) -> None:
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    if plot.log_x:
        axes.set_xscale("log")
        _log_ticks(axes.xaxis)
    if plot.log_y:
        axes.set_yscale("log")
        _log_ticks(axes.yaxis)
    elif axes.dataLim.y0 >= 0:
        # From zero, or a small difference would look large.
        axes.set_ylim(0, 1.05 * axes.dataLim.y1 or 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(lambda value, _: _short(value))


def _log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_minor_locator(NullLocator())
    if high < 10 * low:
        axis.set_major_locator(MaxNLocator(5))
    elif high < 3000 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))


def _short(value: float) -> str:
    for least, unit, suffix in ((1e9, 1e9, "G"), (1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(value) >= least:
            return f"{value / unit:g}{suffix}"
    return f"{value:,g}"
