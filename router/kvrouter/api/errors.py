"""The router's own errors, in OpenAI's shape."""

import math
import random

import msgspec

from kvrouter.dispatch import sse
from kvrouter.dispatch.client import Client
from kvrouter.http.headers import Headers

# Clients take Retry-After as it is, so those that were refused together would all return together.
MIN_JITTER_SECONDS = 3.0
MAX_JITTER_SECONDS = 30.0


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, headers: Headers | None = None
    ) -> None:
        self.status, self.message, self.param, self.headers = status, message, param, headers or []

    @classmethod
    def unauthorized(cls, message: str) -> "ApiError":
        return cls(401, message, headers=[(b"www-authenticate", b"Bearer")])

    @classmethod
    def busy(cls, message: str, expected_wait: float = 1.0) -> "ApiError":
        jitter = min(max(expected_wait, MIN_JITTER_SECONDS), MAX_JITTER_SECONDS)
        return cls.retry_after(message, expected_wait + random.uniform(0, jitter))

    @classmethod
    def retry_after(cls, message: str, seconds: float) -> "ApiError":
        headers = [
            (b"retry-after", b"%d" % math.ceil(seconds)),
            (
                b"retry-after-ms",
                b"%d" % math.ceil(1000 * seconds),
            ),  # the openai and anthropic clients prefer it
        ]
        return cls(429, message, headers=headers)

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
