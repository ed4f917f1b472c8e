"""This checkout's CPU time beside another's, on a machine whose speed drifts.

Both routers run at once, each with its own workers and Redis, and take turns at the same requests.
A turn lasts about a tenth of a second, so a slow spell falls on both.
"""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks.cpu import works
from benchmarks.cpu.checkout import THIS_CHECKOUT
from benchmarks.cpu.relay import SETTLE_SECONDS, ratio_cell
from benchmarks.cpu.rig import Contender, rig
from benchmarks.cpu.works import Work
from kvrouter_loadtest.reports.parts import Table

# On each connection.
REQUESTS_A_TURN = 4
# Even, since the routers trade places after each.
ROUNDS = 4

_Costs = dict[str, list[float]]  # by the work's name, one for each round


async def cpu_beside(other: Path, tokenizer: str, rounds: int) -> Table:
    """Each round starts the routers afresh, since two processes of the same code differ a little."""
    ours: _Costs = defaultdict(list)
    theirs: _Costs = defaultdict(list)
    sides = [(THIS_CHECKOUT, ours), (other, theirs)]
    async with rig(tokenizer) as first, rig(tokenizer) as second:
        for _ in range(rounds):
            for split, makers in ((False, works.COLOCATED), (True, [works.split_requests])):
                async with AsyncExitStack() as stack:
                    routers = [
                        await stack.enter_async_context(own_rig.kvrouter(checkout=checkout, split=split))
                        for own_rig, (checkout, _) in zip((first, second), sides, strict=True)
                    ]
                    for make in makers:
                        work = _first_half(make())
                        for (_, measured), cost in zip(sides, await _measure(routers, work), strict=True):
                            measured[work.name].append(cost)
            # The same code can cost a few percent more in one place than in the other.
            sides.reverse()
    rows = []
    for name in ours:
        costs = [f"{median(side[name]):,.1f}" for side in (ours, theirs)]
        rows.append([name, *costs, ratio_cell(ours[name], theirs[name], digits=3)])
    return Table(["Work", "This checkout", other.name, "Ratio (its range)"], rows, "CPU time, µs")


def _first_half(work: Work) -> Work:
    """Taking turns removes so much noise that half is enough."""
    return replace(work, bodies=work.bodies[: len(work.bodies) // 2])


async def _measure(routers: list[Contender], work: Work) -> list[float]:
    """Each router's clock runs through the other's turns too, so work that it puts off still counts."""
    await asyncio.gather(*(router.client.send_all(work.opening, work.connections) for router in routers))
    await asyncio.sleep(SETTLE_SECONDS)
    before = [router.cpu_seconds for router in routers]
    if work.chunks:
        # One stream outlasts many turns. But streams are paced, so both routers can have them at once.
        await asyncio.gather(*(router.client.send_all(work.bodies, work.connections) for router in routers))
    else:
        await _take_turns(routers, work)
    await asyncio.sleep(SETTLE_SECONDS)
    return [
        work.microseconds_each(router.cpu_seconds - start)
        for router, start in zip(routers, before, strict=True)
    ]


async def _take_turns(routers: list[Contender], work: Work) -> None:
    order = list(routers)
    size = REQUESTS_A_TURN * work.connections
    for start in range(0, len(work.bodies), size):
        for router in order:
            await router.client.send_all(work.bodies[start : start + size], work.connections)
        # So that neither always goes first.
        order.reverse()
