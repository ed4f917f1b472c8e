"""Shares the event loop between streams and the router's background work."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

TICKS = 20
LIGHT_PIECES = 8
# A larger body is read and edited in a thread.
LOOP_BODY_BYTES = 128 << 10

T = TypeVar("T")


async def off_loop_if_large(size: int, job: Callable[[], T], or_if: Callable[[], bool] | None = None) -> T:
    """For work on a body of this size. The limit on open requests' bytes bounds the threads' queue.

    `or_if` tells whether the work is slow all the same. It is asked only of a small body, so it may read it.
    """
    if size > LOOP_BODY_BYTES or (or_if and or_if()):
        return await asyncio.to_thread(job)
    return job()


class Turns:
    """Lets one piece of heavy work run in a turn of the loop, however many tasks have some."""

    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._light_queue = asyncio.Semaphore(LIGHT_PIECES)

    async def wait(self) -> None:
        """The caller may then work for a few milliseconds."""
        async with self._queue:
            await asyncio.sleep(0)

    async def wait_light(self) -> None:
        """For work of under a millisecond, of which several pieces fit in a turn."""
        async with self._light_queue:
            await asyncio.sleep(0)


@asynccontextmanager
async def fair_timeout(seconds: float, excused: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
    """A timeout that does not blame the other side for the router's own delays.

    It counts ticks, so a stall of any length costs one. A tick at which `excused` is true costs none.
    """
    async with asyncio.timeout(None) as timeout:
        countdown = _Countdown(timeout, seconds / TICKS, excused)
        try:
            yield
        finally:
            countdown.stop()


class _Countdown:
    """Not a closure, which would refer to itself and so leave work to the garbage collector."""

    def __init__(self, timeout: asyncio.Timeout, tick_seconds: float, excused: Callable[[], bool]) -> None:
        self._timeout = timeout
        self._tick_seconds = tick_seconds
        self._excused = excused
        self._left = TICKS
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(tick_seconds, self._tick)

    def stop(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if not self._excused():
            self._left -= 1
        if self._left:
            self._timer = self._loop.call_later(self._tick_seconds, self._tick)
        else:
            self._timeout.reschedule(self._loop.time())
