"""Keeps a silent stream's connection open, since proxies on the way close one that is idle."""

import asyncio
import time

from kvrouter.dispatch.answer import Answer

# Until then no headers are sent, so that an error keeps its status.
FIRST_SECONDS = 15.0
# It looks this often, and writes unless a token has come since it last did.
PERIOD_SECONDS = 5.0


class KeepAliveTimer:
    def __init__(self, answer: Answer) -> None:
        self._answer = answer
        self._timer = asyncio.get_running_loop().call_later(FIRST_SECONDS, self._tick)

    def cancel(self) -> None:
        self._timer.cancel()

    def _tick(self) -> None:
        if time.monotonic() - self._answer.last_token_at >= PERIOD_SECONDS:
            self._answer.keep_alive()
        self._timer = asyncio.get_running_loop().call_later(PERIOD_SECONDS, self._tick)
