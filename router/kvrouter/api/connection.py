"""A client's connection: uvicorn's, with limits on how long and how large its idle parts may be."""

import asyncio
import time

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from kvrouter.api.errors import ApiError

HEAD_SECONDS = 10.0
MAX_HEAD_BYTES = 64 << 10


class ClientConnection(HttpToolsProtocol):
    """A timer for each would cost every request, so the server calls `check` on all from time to time."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._heard_at = time.monotonic()
        self._head_since: float | None = self._heard_at
        self._blocked_since: float | None = None
        self._in_body = False
        self._framing_bytes = 0  # since the last byte of a body: a head, or a chunk's line, or trailers

    def check(self, now: float, idle_seconds: float) -> None:
        if self.flow.read_paused:
            self._heard_at = now
        if self._blocked_since and now - self._blocked_since > idle_seconds:
            self.transport.abort()
        elif self._head_since and now - self._head_since > HEAD_SECONDS and not self._answering:
            self._refuse(ApiError(408, f"The request's headers took over {HEAD_SECONDS:g} s."))
        elif self._in_body and now - self._heard_at > idle_seconds:
            self._refuse(ApiError(408, f"The request's body stood still for over {idle_seconds:g} s."))

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        # Blank lines begin no message, but they do stop uvicorn's keep-alive timer.
        if not (self._head_since or self._in_body):
            self._head_since = self._heard_at
        self._framing_bytes += len(data)
        super().data_received(data)
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse_head()

    def on_headers_complete(self) -> None:
        if self._framing_bytes > MAX_HEAD_BYTES:
            size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
            if size > MAX_HEAD_BYTES:
                self._refuse_head()
        if not self.transport.is_closing():
            super().on_headers_complete()
        self._head_since, self._in_body, self._framing_bytes = None, True, 0
        self.headers = []  # trailers would otherwise join the request's headers

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body, self._framing_bytes = False, 0
        if not self.transport.is_closing():
            super().on_message_complete()

    def pause_writing(self) -> None:
        self._blocked_since = time.monotonic()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._blocked_since = None
        super().resume_writing()

    def _refuse_head(self) -> None:
        self._refuse(ApiError(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes."))

    def _refuse(self, error: ApiError) -> None:
        replied = (
            self.cycle is not None and self.cycle.response_started and (self._in_body or self._answering)
        )
        if not (replied or self.transport.is_closing()):
            body = msgspec.json.encode({"error": error.detail()})
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(
                body
            )
            self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[error.status], head, body))
        self.transport.close()
