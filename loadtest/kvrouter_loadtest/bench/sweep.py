"""Replays a workload at each rate, and watches that the client keeps up."""

import asyncio
import gc
import math
import resource
import secrets
import signal
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvrouter.errors import InputError
from kvrouter_loadtest.bench.client import OUT_OF_SOCKETS
from kvrouter_loadtest.bench.endpoint import Endpoint, examine
from kvrouter_loadtest.bench.lag import LagWatch, Strain
from kvrouter_loadtest.bench.replay import Dialect, replay
from kvrouter_loadtest.reports.measures import Outcome, Slo, Spread, Summary, summarize
from kvrouter_loadtest.reports.output import progress, warn
from kvrouter_loadtest.workloads.workload import MAX_ID, Workload

MAX_SEND_LAG_SECONDS = 0.05
# Of the tokens asked for.
MIN_OUTPUT_SHARE = 0.9
# A longer pause in a workload is announced, or the run would seem to hang.
LONG_PAUSE_SECONDS = 60
_REFRESH_SECONDS = 0.5
_LOG_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Run:
    rate: float
    summary: Summary
    # By cause: an HTTP status, or one of the client's few names for a broken stream.
    errors: dict[str, int]
    # In flight at an interrupt. They are in no figure.
    unfinished: int
    send_lag_p99: float
    strain: Strain
    client_limited: bool


@dataclass(slots=True)
class Sweep:
    endpoint: Endpoint
    runs: list[Run]
    warnings: list[str]
    interrupted: bool = False

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        warn(message)


class _Traffic:
    """A turn is in flight from its first try until its last is over."""

    def __init__(self) -> None:
        self.send_lags: list[float] = []
        self.ended = 0

    @property
    def in_flight(self) -> int:
        return len(self.send_lags) - self.ended

    def end_one(self) -> None:
        self.ended += 1


async def sweep(
    url: str,
    model: str | None,
    dialect: Dialect,
    workloads: Sequence[tuple[float | None, Workload]],
    slo: Slo,
) -> Sweep:
    """SIGINT or SIGTERM ends it early, with what was measured. Raises InputError before it sends load."""
    usual = dialect.format_for(workloads[0][1].sessions[0])
    endpoint = await examine(url, model, dialect, usual)
    result = Sweep(endpoint, [], [])
    for message in endpoint.warnings:
        result.warn(message)
    _check_lengths(result, max((workload for _, workload in workloads), key=lambda each: each.requests))
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    # A collection that walks the workload would be measured as the server's delay.
    gc.freeze()
    gc.set_threshold(20_000)
    for rate, workload in workloads:
        await _run(result, workload, rate or workload.rate, slo, stop)
        if stop.is_set():
            result.interrupted = True
            result.warn(
                f"Stopped early. The {result.runs[-1].unfinished:,} requests in flight are left out, "
                "which flatters the last run."
            )
            break
    return result


def _check_lengths(result: Sweep, workload: Workload) -> None:
    limit = result.endpoint.max_model_len
    if not limit:
        return
    lengths = [turn.input_length + turn.output_length for each in workload.sessions for turn in each.turns]
    over = sum(length > limit for length in lengths)
    text = f"longer than the endpoint's max_model_len of {limit:,} tokens, prompt and answer together"
    if over == len(lengths):
        raise InputError(f"every request is {text}; the shortest has {min(lengths):,}")
    if over:
        result.warn(f"{over:,} of {len(lengths):,} requests are {text}. Those it refuses count as misses.")


def _longest_pause(workload: Workload) -> float:
    starts = sorted(session.start for session in workload.sessions)
    between = [later - earlier for earlier, later in pairwise(starts)]
    within = [turn.think_seconds for session in workload.sessions for turn in session.turns]
    return max(between + within)


async def _run(result: Sweep, workload: Workload, rate: float, slo: Slo, stop: asyncio.Event) -> None:
    endpoint = result.endpoint
    label = f"{rate:.4g} req/s"
    pause = _longest_pause(workload)
    if pause > LONG_PAUSE_SECONDS:
        warn(f"At {label} this workload has a pause of {pause:,.0f} s. --duration or --rate shortens a run.")
    outcomes: list[Outcome] = []
    traffic = _Traffic()
    watch = LagWatch()
    load = asyncio.create_task(
        replay(
            workload,
            endpoint.url,
            endpoint.model,
            outcomes.append,
            dialect=endpoint.dialect,
            # Not seeded: a run must not find the prompts of an earlier one in the cache.
            id_offset=secrets.randbelow(MAX_ID),
            on_send=traffic.send_lags.append,
            on_end=traffic.end_one,
        )
    )
    await _follow(load, stop, label, workload.requests, traffic)
    strain = watch.stop()

    errors = Counter(outcome.error for outcome in outcomes if outcome.error)
    send_lag = Spread.of(traffic.send_lags).p99
    limited = strain.excessive or send_lag > MAX_SEND_LAG_SECONDS
    if limited:
        result.warn(
            f"At {label} the client itself is a bottleneck, so latencies are overstated: requests left "
            f"{send_lag * 1000:,.0f} ms late at p99, {strain}. Lower the rate, or give it a core of its own."
        )
    if unsent := errors[OUT_OF_SOCKETS]:
        result.warn(
            f"At {label} the client itself is a bottleneck: it had no socket for {unsent:,} requests. "
            f"It may open {resource.getrlimit(resource.RLIMIT_NOFILE)[0]:,} files (ulimit -n)."
        )
    if not errors and len(outcomes) == workload.requests:
        asked = sum(turn.output_length for session in workload.sessions for turn in session.turns)
        share = sum(outcome.output_tokens for outcome in outcomes) / asked
        if share < MIN_OUTPUT_SHARE:
            result.warn(f"At {label} the answers had only {share:.0%} of the tokens that were asked for.")
    summary = summarize(outcomes, slo)
    unfinished = traffic.in_flight
    if summary.failed < summary.offered and math.isnan(summary.hit_rate):
        result.warn(
            f"At {label} the hit rate is unknown: no answer had cached_tokens. "
            "vLLM reports them with --enable-prompt-tokens-details."
        )
    result.runs.append(
        Run(rate, summary, dict(errors.most_common()), unfinished, send_lag, strain, limited or unsent > 0)
    )


async def _follow(
    load: asyncio.Task[None], stop: asyncio.Event, label: str, total: int, traffic: _Traffic
) -> None:
    """Shows progress until the load ends or is stopped: a bar on a terminal, or else a line now and then."""
    logged = time.monotonic()
    with progress() as bars:
        bar = bars.add_task(label, total=total)
        while not load.done():
            await asyncio.wait([load], timeout=_REFRESH_SECONDS)
            if stop.is_set():
                load.cancel()
            text = f"{label}: {traffic.ended:,} of {total:,} done, {traffic.in_flight:,} in flight"
            bars.update(bar, description=text, completed=traffic.ended)
            if bars.disable and time.monotonic() - logged > _LOG_SECONDS:
                logged = time.monotonic()
                warn(text, style="")
    if not load.cancelled():
        load.result()
