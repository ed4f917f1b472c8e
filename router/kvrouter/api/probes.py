"""The pages that both ports serve."""

from collections.abc import Awaitable, Callable

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from kvrouter.api.errors import ApiError
from kvrouter.telemetry.status import Status

JSON = "application/json"
# A status, a type and a body.
Page = tuple[int, str, bytes]


class Probes:
    def __init__(self, status: Status, exposition: Callable[[], Awaitable[bytes]]) -> None:
        self._status, self._exposition = status, exposition
        self.pages = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}

    async def _health(self) -> Page:
        return 200, JSON, b'{"status":"ok"}'

    async def _ready(self) -> Page:
        if reason := self._status.not_ready():
            return _unavailable(reason)
        return 200, JSON, b'{"status":"ready"}'

    async def _metrics(self) -> Page:
        try:
            return 200, CONTENT_TYPE_LATEST, await self._exposition()
        except OSError:
            return _unavailable("Another of the router's processes does not answer.")


def _unavailable(reason: str) -> Page:
    return 503, JSON, msgspec.json.encode({"error": ApiError(503, reason).detail()})
