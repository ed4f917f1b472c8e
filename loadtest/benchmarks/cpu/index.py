"""The index at scale: its memory, the collector's pause, and a new replica's time to load it."""

import asyncio
import gc
import os
import random
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

from benchmarks.cpu.rig import WORKERS, Contender, Rig, resident_bytes
from benchmarks.cpu.streams import STEP_BLOCKS, publish_blocks
from kvrouter.blocks import TOKEN_BYTES
from kvrouter.index.cache import WorkerCache
from kvrouter.vllm.kv_events import Removed, Stored, labels
from kvrouter_loadtest.reports.parts import Table

WARM_BLOCKS = 1954 * STEP_BLOCKS
WARM_CAPACITY = 3 * WARM_BLOCKS // WORKERS


def _fill(blocks: int) -> list[str]:
    """Caches of 20,000 to 100,000 blocks, each filled and then turned over once."""
    gc.freeze()
    rng = random.Random(0)
    caches: list[WorkerCache] = []
    before = resident_bytes(os.getpid())
    while (held := sum(cache.sizes()["gpu"] for cache in caches)) < blocks:
        steps = rng.randint(40, 200)
        recent: deque[bytes] = deque()
        cache = WorkerCache()
        caches.append(cache)
        cache.describe("m", 1, steps * STEP_BLOCKS, None)
        for _ in range(2 * steps):
            if len(recent) == steps:
                cache.apply(Removed(labels(memoryview(recent.popleft()).cast("Q").tolist())))
            recent.append(rng.randbytes(8 * STEP_BLOCKS))
            hashes = labels(memoryview(recent[-1]).cast("Q").tolist())
            cache.apply(Stored(hashes, None, rng.randbytes(STEP_BLOCKS * TOKEN_BYTES), 1))
    size = resident_bytes(os.getpid()) - before
    began = time.perf_counter()
    gc.collect()
    return [f"{held:,}", f"{size / held:.0f}", f"{(time.perf_counter() - began) * 1000:.1f}"]


def memory() -> Table:
    """Each in a fresh process, whose start-up objects are frozen as the router's are."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(_fill, (10**6, 10**7)))
    return Table(["Blocks", "Resident bytes a block", "Full collection, ms"], rows, "Index memory")


async def _blocks(router: Contender) -> int:
    return sum(worker["blocks"]["gpu"] for worker in (await router.status()).json()["workers"])


async def warm_start(rig: Rig) -> Table:
    """Beside a first replica: with an empty index, and with a million blocks in Redis."""
    rows = []

    async def start() -> None:
        began = time.monotonic()
        async with rig.kvrouter() as router:
            seconds = time.monotonic() - began
            rows.append([f"{await _blocks(router):,}", f"{seconds:.1f}"])

    async with rig.kvrouter() as first:
        await start()
        await publish_blocks(rig, WARM_BLOCKS, 100_000, WARM_CAPACITY)
        while await _blocks(first) < WARM_BLOCKS:
            await asyncio.sleep(0.5)
        await asyncio.sleep(5)
        await start()
    return Table(["Blocks known", "Seconds"], rows, "From a new replica's launch to its first answer")
