"""The router's own errors, in OpenAI's shape."""

import math

import msgspec

from kvrouter.dispatch import sse
from kvrouter.dispatch.client import Client
from kvrouter.fleet.upstream import Headers


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, headers: Headers | None = None
    ) -> None:
        self.status, self.message, self.param, self.headers = status, message, param, headers or []

    @classmethod
    def busy(cls, message: str, retry_after: float = 1.0) -> "ApiError":
        return cls(429, message, headers=[(b"retry-after", b"%d" % math.ceil(retry_after))])

    def detail(self) -> dict[str, object]:
        kind = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}.get(self.status)
        kind = kind or ("invalid_request_error" if self.status < 500 else "server_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.status}


def send_error(client: Client, error: ApiError, *, named_events: bool = False) -> None:
    """As a reply; or in mid-stream as an event. Any other reply under way is left to be cut off."""
    if not client.status:
        headers = [*sse.JSON_HEADERS, *error.headers]
        client.reply(error.status, headers, msgspec.json.encode({"error": error.detail()}))
    elif client.transcript and named_events:
        client.end_stream(b"event: error\n" + sse.encode({"type": "error", "error": error.detail()}))
    elif client.transcript:
        client.end_stream(sse.encode({"error": error.detail()}))
