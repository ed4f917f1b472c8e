"""How the lab's commands show the summaries of runs."""

import math
from collections.abc import Callable, Mapping, Sequence

from kvrouter_loadtest.reports.measures import Summary
from kvrouter_loadtest.reports.output import milliseconds
from kvrouter_loadtest.reports.parts import Plot, Table

_ROWS: dict[str, Callable[[Summary], str]] = {
    "Requests": lambda run: f"{run.offered:,}",
    "Failed or refused": lambda run: f"{run.failed:,}",
    "Within the SLO": lambda run: f"{run.attainment:.1%}",
    "Goodput, req/s": lambda run: f"{run.goodput:.2f}",
    "Served, req/s": lambda run: f"{run.requests_per_second:.2f}",
    "Output tokens/s": lambda run: f"{run.output_tokens_per_second:,.0f}",
    "Cache hit rate": lambda run: "-" if math.isnan(run.hit_rate) else f"{run.hit_rate:.1%}",
    "TTFT, median": lambda run: milliseconds(run.ttft.p50),
    "TTFT, p90": lambda run: milliseconds(run.ttft.p90),
    "TTFT, p99": lambda run: milliseconds(run.ttft.p99),
    "TPOT, median": lambda run: milliseconds(run.tpot.p50),
    "TPOT, p99": lambda run: milliseconds(run.tpot.p99),
    "ITL, median": lambda run: milliseconds(run.itl.p50),
    "ITL, p99": lambda run: milliseconds(run.itl.p99),
    "Latency, median": lambda run: milliseconds(run.latency.p50),
    "Latency, p99": lambda run: milliseconds(run.latency.p99),
}
_PLOTS: dict[str, tuple[Callable[[Summary], float], bool]] = {
    "Within the SLO, %": (lambda run: 100 * run.attainment, False),
    "Goodput, req/s": (lambda run: run.goodput, False),
    "TTFT p90, s": (lambda run: run.ttft.p90, True),
    "ITL p99, ms": (lambda run: 1000 * run.itl.p99, True),
}


def summary_table(runs: Mapping[str, Summary], corner: str = "", title: str = "") -> Table:
    """A column for each run."""
    return Table([corner, *runs], [[name, *map(cell, runs.values())] for name, cell in _ROWS.items()], title)


def sweep_plots(sweeps: Mapping[str, Sequence[tuple[float, Summary]]]) -> list[Plot]:
    """A line for each sweep of (offered rate, summary)."""
    return [
        Plot(
            title.partition(",")[0],
            "Offered, req/s",
            title,
            {name: sorted((rate, figure(run)) for rate, run in runs) for name, runs in sweeps.items()},
            log_y=log,
        )
        for title, (figure, log) in _PLOTS.items()
    ]
