"""kvrouter's streams: their gaps while it is busy with other work, and their memory."""

import asyncio
import random
import resource
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise, repeat
from statistics import median, quantiles

from benchmarks.cpu import traffic
from benchmarks.cpu.canned import BLOCK_SIZE, BLOCKS, STEP_SECONDS
from benchmarks.cpu.rig import Contender, Rig, resident_bytes
from kvrouter.blocks import TOKEN_BYTES, chain
from kvrouter.protocols.body import Body
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.routes import ROUTES
from kvrouter_loadtest.engine import BlocksRemoved, BlocksStored, CacheEvent
from kvrouter_loadtest.reports.parts import Table

SECONDS = 4
STEP_BLOCKS = 8192 // BLOCK_SIZE
LONG_PROMPTS_PER_SECOND = 4
BLOCKS_PER_SECOND = 100_000
OPEN_STREAMS = 10_000

_labels = map(random.Random(0).getrandbits, repeat(64))
_Work = Callable[[], Awaitable[object]]


def _steps(tokens: bytes) -> list[CacheEvent]:
    hashes = chain(0, tokens, BLOCK_SIZE)
    width = BLOCK_SIZE * TOKEN_BYTES
    events: list[CacheEvent] = []
    parent = None
    for at in range(0, len(hashes), STEP_BLOCKS):
        part = hashes[at : at + STEP_BLOCKS]
        events.append(BlocksStored(part, parent, tokens[at * width : (at + len(part)) * width], ""))
        parent = part[-1]
    return events


def _long_prompts(rig: Rig, router: Contender) -> _Work:
    bodies = [traffic.chat(traffic.text(128_000)) for _ in range(SECONDS * LONG_PROMPTS_PER_SECOND)]
    # The workers know each by its length, so no two may have the same.
    bodies = list({len(body) + n: body + b" " * n for n, body in enumerate(bodies)}.values())
    prepared = {len(body): _steps(rig.encoder.encode(ROUTES[CHAT](Body(body))).tokens) for body in bodies}
    for worker in rig.workers:
        worker.prepared = prepared

    async def send() -> None:
        for body in bodies:
            await asyncio.gather(router.client.send(body), asyncio.sleep(1 / LONG_PROMPTS_PER_SECOND))

    return send


async def publish_blocks(rig: Rig, blocks: int, per_second: float, capacity: int = BLOCKS) -> None:
    """New prompts of a full step each. Beyond half of the capacity, as many old blocks are removed."""
    rng = random.Random(0)
    began = time.monotonic()
    held: list[list[int]] = []
    tokens = b"".join(rng.randrange(40_000).to_bytes(TOKEN_BYTES, "little") for _ in range(8192))
    for step in range(blocks // STEP_BLOCKS):
        await asyncio.sleep(began + step * STEP_BLOCKS / per_second - time.monotonic())
        held.append([next(_labels) for _ in range(STEP_BLOCKS)])
        events: list[CacheEvent] = [BlocksStored(held[-1], None, tokens, f"{next(_labels)}")]
        if len(held) > len(rig.workers) * (capacity // STEP_BLOCKS // 2):
            events.insert(0, BlocksRemoved(held.pop(0)))
        rig.workers[step % len(rig.workers)].publisher.publish(events)


async def _beside_streams(router: Contender, work: _Work) -> tuple[float, float, float]:
    """The p99 and the longest of the streams' gaps, and the router's CPU time."""
    bodies = [traffic.small_chat(int(SECONDS / STEP_SECONDS)) for _ in range(20)]
    before = router.cpu_seconds
    streams, _ = await asyncio.gather(router.client.send_all(bodies, len(bodies)), work())
    gaps = [later - earlier for times in streams for earlier, later in pairwise(times[1:])]
    return quantiles(gaps, n=100)[98], max(gaps), router.cpu_seconds - before


async def gaps(rig: Rig, rounds: int) -> Table:
    names = [
        "Nothing",
        f"{LONG_PROMPTS_PER_SECOND} new 128k-token prompts a second",
        f"Events that store and remove {BLOCKS_PER_SECOND:,} blocks a second",
    ]
    nothing = partial(asyncio.sleep, 0)
    events = partial(publish_blocks, rig, BLOCKS_PER_SECOND * SECONDS, BLOCKS_PER_SECOND)
    runs = []
    async with rig.kvrouter() as router:
        for _ in range(rounds):
            works: list[_Work] = [nothing, _long_prompts(rig, router), events]
            runs.append([await _beside_streams(router, work) for work in works])
    medians = [[median(figure) for figure in zip(*each, strict=True)] for each in zip(*runs, strict=True)]
    rows = [
        [name, f"{p99 * 1000:.1f}", f"{most * 1000:.1f}", ""]
        for name, (p99, most, _) in zip(names, medians, strict=True)
    ]
    rows[-1][-1] = f"{BLOCKS_PER_SECOND * SECONDS / (medians[-1][2] - medians[0][2]):,.0f}"
    return Table(
        ["Beside", "p99, ms", "Longest, ms", "Blocks a CPU second"],
        rows,
        "Gaps of 20 streams that are paced at 10 ms",
    )


async def soak(rig: Rig, minutes: int) -> Table:
    """Each stream has a chunk a second, ends after 20 to 200 of them, and is followed by another."""
    for worker in rig.workers:
        worker.chunk_seconds = 1.0
    async with rig.kvrouter() as router:
        # Each takes two descriptors, here and in the router, and idle connections take more.
        most = min(OPEN_STREAMS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 1000)
        rng = random.Random(0)
        before = resident_bytes(router.pid)
        rows = []

        async def keep_one_open(delay: float) -> None:
            await asyncio.sleep(delay)
            while True:
                await router.client.send(traffic.small_chat(rng.randint(20, 200)))

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_one_open(20 * n / most)) for n in range(most)]
            for minute in range(1, minutes + 1):
                await asyncio.sleep(60)
                workers = (await router.status()).json()["workers"]
                now = resident_bytes(router.pid)
                streams = sum(worker["in_flight_requests"] for worker in workers)
                rows.append(
                    [str(minute), f"{streams:,}", f"{now / 1e6:.0f}", f"{(now - before) / streams / 1e3:.1f}"]
                )
            for task in tasks:
                task.cancel()
    return Table(["Minute", "Open streams", "Resident, MB", "KB a stream"], rows, "A soak")
