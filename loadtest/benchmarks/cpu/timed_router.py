"""python timed_router.py LOG FLAGS...

Runs `kvrouter serve`, and logs the CPU time that its event loop spends between two ticks.
Unlike a stream's gap, that does not grow when other programs keep the machine busy.
"""

import asyncio
import runpy
import sys
import time
from collections.abc import Coroutine
from typing import Any

import uvloop

TICK_SECONDS = 0.005


async def _tick(path: str) -> None:
    with open(path, "a", buffering=1) as log:
        while True:
            before = time.thread_time()
            await asyncio.sleep(TICK_SECONDS)
            if (spent := time.thread_time() - before) > 0.001:
                print(spent, file=log)


def main() -> None:
    _, log, *flags = sys.argv
    sys.argv = ["kvrouter", "serve", *flags]
    run = uvloop.run

    async def beside_ticks(serve: Coroutine[Any, Any, None]) -> None:
        ticking = asyncio.create_task(_tick(log))
        await serve
        ticking.cancel()

    uvloop.run = lambda serve: run(beside_ticks(serve))  # type: ignore[assignment, misc]
    runpy.run_module("kvrouter", run_name="__main__")


if __name__ == "__main__":
    main()
