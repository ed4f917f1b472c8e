"""What each router costs: its CPU time for each kind of work, and the time that it adds to a first token."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from statistics import median, quantiles

from benchmarks.cpu import traffic, works
from benchmarks.cpu.rig import (
    CACHE_AWARE,
    DIRECT,
    KV_AWARE,
    NAMES,
    NGINX,
    OURS,
    SMG,
    Contender,
    Rig,
)
from benchmarks.cpu.works import Work
from kvrouter_loadtest.reports.parts import Table

WITH_SLO = "kvrouter with an SLO"
_SLO = "--slo-ttft-ms", "3000", "--slo-tpot-ms", "50"
# Time for events and Redis writes that a request has caused.
SETTLE_SECONDS = 0.15

SATURATING_REQUESTS = 6000

_Starters = dict[str, Callable[[], AbstractAsyncContextManager[Contender]]]


def ratio_cell(ours: list[float], theirs: list[float], digits: int = 2) -> str:
    """The median of the rounds' ratios, and their range."""
    ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
    return f"{median(ratios):.{digits}f} ({min(ratios):.{digits}f} to {max(ratios):.{digits}f})"


async def _cost(router: Contender, work: Work) -> float:
    await router.client.send_all(work.opening, work.connections)
    await asyncio.sleep(SETTLE_SECONDS)
    before = router.cpu_seconds
    await router.client.send_all(work.bodies, work.connections)
    await asyncio.sleep(SETTLE_SECONDS)
    return work.microseconds_each(router.cpu_seconds - before)


async def cpu(rig: Rig, rounds: int) -> Table:
    """Each round starts every router afresh, by itself, so that none pays for another's events."""
    colocated: _Starters = {
        OURS: rig.kvrouter,
        WITH_SLO: partial(rig.kvrouter, *_SLO),
        **{name: partial(rig.contender, name) for name in (CACHE_AWARE, KV_AWARE, SMG, NGINX)},
    }
    split: _Starters = {
        OURS: partial(rig.kvrouter, split=True),
        CACHE_AWARE: partial(rig.rival, CACHE_AWARE, "--kv-connector", "nixl", split=True),
    }
    costs: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for starters, makers in ((colocated, works.COLOCATED), (split, [works.split_requests])):
            for name, start in starters.items():
                async with start() as router:
                    for make in makers:
                        if name == SMG and make is works.token_ids:
                            continue  # it takes none
                        work = make()
                        costs[work.name][name].append(await _cost(router, work))
    rows = []
    for row, by_name in costs.items():
        cells = {name: f"{median(each):,.1f}" for name, each in by_name.items()}
        rivals = [by_name[name] for name in (CACHE_AWARE, KV_AWARE, SMG) if name in by_name]
        ratio = ratio_cell(by_name[OURS], min(rivals, key=median))
        rows.append([row, *(cells.get(name, "") for name in colocated), ratio])
    return Table(["Work", *colocated, "To the cheapest Rust router"], rows, "CPU time, µs")


async def _first_tokens(router: Contender, rate: float, seconds: float) -> list[float]:
    """Of Poisson arrivals."""
    rng = random.Random(0)
    due = time.monotonic()
    tasks = []
    for _ in range(int(rate * seconds)):
        due += rng.expovariate(rate)
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(router.client.send(traffic.small_chat(chunks=2))))
    return [times[1] - times[0] for times in await asyncio.gather(*tasks)]


async def added_ttft(rig: Rig, rounds: int) -> Table:
    """At half of the slowest router's saturation."""
    rates = {}
    waits = defaultdict(list)
    for name in NAMES:
        async with rig.contender(name) as router:
            bodies = [traffic.small_chat(chunks=2) for _ in range(SATURATING_REQUESTS)]
            began = time.monotonic()
            await router.client.send_all(bodies, 256)
            rates[name] = len(bodies) / (time.monotonic() - began)
    rate = min(rates.values()) / 2
    for _ in range(rounds):
        for name in NAMES:
            async with rig.contender(name) as router:
                await _first_tokens(router, rate, 0.5)
                cuts = quantiles(await _first_tokens(router, rate, 3), n=100)
                waits[name].append((cuts[49], cuts[98]))
    typical = {name: [median(cut) for cut in zip(*each, strict=True)] for name, each in waits.items()}
    rows = []
    for name in NAMES:
        added = [wait - direct for wait, direct in zip(typical[name], typical[DIRECT], strict=True)]
        rows.append([name, f"{rates[name]:,.0f}", *(f"{seconds * 1000:.2f}" for seconds in added)])
    return Table(
        ["Router", "Saturation, req/s", "p50, ms", "p99, ms"], rows, f"Added TTFT at {rate:,.0f} req/s"
    )
