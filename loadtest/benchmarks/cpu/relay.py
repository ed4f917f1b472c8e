"""What each router costs: its CPU time for each kind of work, and the time that it adds to a first token."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from statistics import median, quantiles

from benchmarks.cpu import traffic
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
from kvrouter_loadtest.reports.output import Table

CHUNKS = 200
WITH_SLO = "kvrouter with an SLO"
_SLO = "--slo-ttft-ms", "3000", "--slo-tpot-ms", "50"
# Time for events and Redis writes that a request has caused.
SETTLE_SECONDS = 0.15

_Figures = dict[str, dict[str, list[float]]]


async def _cpu(router: Contender, bodies: list[bytes], connections: int, units: int = 1) -> float:
    before = router.cpu_seconds
    await router.client.send_all(bodies, connections)
    await asyncio.sleep(SETTLE_SECONDS)
    return (router.cpu_seconds - before) * 1e6 / len(bodies) / units


async def _small(router: Contender) -> float:
    return await _cpu(router, [traffic.small_chat() for _ in range(4000)], 32)


async def _chunk(router: Contender) -> float:
    return await _cpu(router, [traffic.small_chat(CHUNKS) for _ in range(100)], 100, CHUNKS)


async def _follow_up(router: Contender) -> float:
    sessions = [traffic.conversation() for _ in range(80)]
    await _cpu(router, list(map(next, sessions)), 8)
    return await _cpu(router, [next(session) for _ in range(10) for session in sessions], 8)


async def _new(router: Contender) -> float:
    return await _cpu(router, [traffic.chat(traffic.text(8000)) for _ in range(500)], 8)


async def _ids(router: Contender) -> float:
    return await _cpu(router, [traffic.token_ids(8000) for _ in range(300)], 8)


WORKS: dict[str, Callable[[Contender], Awaitable[float]]] = {
    "Small chat request": _small,
    "Streamed chunk": _chunk,
    "8k-token follow-up turn": _follow_up,
    "New 8k-token prompt": _new,
    "The same, as token ids": _ids,
}


async def cpu(rig: Rig, rounds: int) -> Table:
    """Each round starts every router afresh, by itself, so that none pays for another's events."""
    figures: _Figures = defaultdict(lambda: defaultdict(list))
    for _ in range(rounds):
        for name in (OURS, WITH_SLO, CACHE_AWARE, KV_AWARE, SMG, NGINX):
            async with rig.contender(OURS, *_SLO) if name == WITH_SLO else rig.contender(name) as router:
                await router.client.send_all([traffic.small_chat() for _ in range(1000)], 32)
                for work, measure in WORKS.items():
                    if (name, measure) != (SMG, _ids):  # it takes no token ids
                        figures[work][name].append(await measure(router))
            rig.forget_events()
        for name, flags in ((OURS, ()), (CACHE_AWARE, ("--kv-connector", "nixl"))):
            async with rig.contender(name, *flags, split=True) as router:
                await router.client.send_all([traffic.small_chat() for _ in range(1000)], 32)
                figures["A split request"][name].append(await _small(router))
    names, rows = list(figures["Small chat request"]), []
    for work, by_name in figures.items():
        cells = [f"{median(by_name[name]):,.1f}" if name in by_name else "" for name in names]
        rival = min((by_name[name] for name in (CACHE_AWARE, KV_AWARE, SMG) if name in by_name), key=median)
        ratios = [ours / theirs for ours, theirs in zip(by_name[OURS], rival, strict=True)]
        rows.append([work, *cells, f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"])
    return Table(["Work", *names, "To the cheapest Rust router"], rows, "CPU time, µs")


async def _first_tokens(router: Contender, rate: float, seconds: float) -> list[float]:
    """Of Poisson arrivals."""
    rng, due, tasks = random.Random(0), time.monotonic(), []
    for _ in range(int(rate * seconds)):
        due += rng.expovariate(rate)
        await asyncio.sleep(due - time.monotonic())
        tasks.append(asyncio.create_task(router.client.send(traffic.small_chat(chunks=2))))
    return [times[1] - times[0] for times in await asyncio.gather(*tasks)]


async def added_ttft(rig: Rig, rounds: int) -> Table:
    """At half of the slowest router's saturation."""
    rates, waits = {}, defaultdict(list)
    for name in NAMES:
        async with rig.contender(name) as router:
            began = time.monotonic()
            await router.client.send_all([traffic.small_chat(chunks=2) for _ in range(6000)], 256)
            rates[name] = 6000 / (time.monotonic() - began)
        rig.forget_events()
    rate = min(rates.values()) / 2
    for _ in range(rounds):
        for name in NAMES:
            async with rig.contender(name) as router:
                await _first_tokens(router, rate, 0.5)
                cuts = quantiles(await _first_tokens(router, rate, 3), n=100)
                waits[name].append((cuts[49], cuts[98]))
            rig.forget_events()
    typical = {name: [median(cut) for cut in zip(*each, strict=True)] for name, each in waits.items()}
    rows = [
        [
            name,
            f"{rates[name]:,.0f}",
            *(f"{(a - b) * 1000:.2f}" for a, b in zip(typical[name], typical[DIRECT], strict=True)),
        ]
        for name in NAMES
    ]
    return Table(
        ["Router", "Saturation, req/s", "p50, ms", "p99, ms"], rows, f"Added TTFT at {rate:,.0f} req/s"
    )
