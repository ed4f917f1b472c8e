"""The pages that both ports serve."""

from collections.abc import Awaitable, Callable, Mapping

from kvrouter.http.errors import HttpError
from kvrouter.protocols.request import ApiRequest
from kvrouter.telemetry.status import Status

JSON = "application/json"
# A status, a type and a body.
Page = tuple[int, str, bytes]


class Probes:
    def __init__(self, status: Status, exposition: Callable[[str], Awaitable[tuple[str, bytes]]]) -> None:
        """`exposition` takes an Accept header, and gives a content type and the metrics."""
        self._status = status
        self._exposition = exposition

    async def health(self) -> Page:
        return 200, JSON, b'{"status":"ok"}'

    async def ready(self) -> Page:
        if reason := self._status.not_ready():
            return _unavailable(reason)
        return 200, JSON, b'{"status":"ready"}'

    async def metrics(self, headers: Mapping[bytes, bytes]) -> Page:
        try:
            kind, page = await self._exposition(headers.get(b"accept", b"").decode("latin-1"))
        except OSError:
            return _unavailable("Another of the router's processes does not answer.")
        return 200, kind, page


def _unavailable(reason: str) -> Page:
    return 503, JSON, ApiRequest.error_body(HttpError(503, reason))
