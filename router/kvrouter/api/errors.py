"""The router's own errors, in OpenAI's shape."""

import msgspec

from kvrouter.dispatch.relay import Client
from kvrouter.dispatch.upstream import Headers


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, headers: Headers | None = None
    ) -> None:
        self.status, self.message, self.param, self.headers = status, message, param, headers or []

    def detail(self) -> dict[str, object]:
        kind = {404: "not_found_error", 429: "rate_limit_error"}.get(self.status)
        kind = kind or ("invalid_request_error" if self.status < 500 else "server_error")
        return {"message": self.message, "type": kind, "param": self.param, "code": self.status}


async def send_error(client: Client, error: ApiError, *, named_events: bool = False) -> None:
    """As a reply; or in mid-stream as an event. Any other reply under way is left to be cut off."""
    if not client.status:
        headers = [(b"content-type", b"application/json"), *error.headers]
        await client.reply(error.status, headers, msgspec.json.encode({"error": error.detail()}))
    elif client.event_stream:
        event = b"" if client.tail.endswith((b"\n\n", b"\r\n\r\n")) or not client.tail else b"\n\n"
        if named_events:
            event += b"event: error\ndata: " + msgspec.json.encode({"type": "error", "error": error.detail()})
        else:
            event += b"data: " + msgspec.json.encode({"error": error.detail()})
        await client.send({"type": "http.response.body", "body": event + b"\n\n"})
