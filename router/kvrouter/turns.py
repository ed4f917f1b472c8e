"""Shares the event loop between streams and the router's background work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

TICKS = 20


class Turns:
    """Lets one piece of heavy work run in a turn of the loop, however many tasks have some."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()

    async def wait(self) -> None:
        """The caller may then work for a few milliseconds."""
        async with self._queue:
            await asyncio.sleep(0)


@asynccontextmanager
async def fair_timeout(seconds: float, excused: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
    """A timeout that does not blame the other side for the router's own delays.

    It counts ticks, so a stall of any length costs one. A tick at which `excused` is true costs none.
    """
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def tick(left: int) -> None:
        nonlocal timer
        if not excused():
            left -= 1
        if left:
            timer = loop.call_later(seconds / TICKS, tick, left)
        else:
            timeout.reschedule(loop.time())

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / TICKS, tick, TICKS)
        try:
            yield
        finally:
            timer.cancel()
