"""A client's HTTP/1.1 connection, on httptools' parser. Unlike ASGI, it lets a chunk pass without a task."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Awaitable, Callable
from random import getrandbits
from urllib.parse import unquote

import httptools

from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.exchange import CLIENT_LEFT, Exchange
from kvrouter.dispatch.headers import lines
from kvrouter.http.headers import Headers

HEAD_SECONDS = 10.0
MAX_HEAD_BYTES = 64 << 10
# Longer than clients and load balancers keep an idle connection (Google's: 600 s), so they close it first.
KEEP_ALIVE_SECONDS = 650

_is_plain_path = re.compile(rb"/[^?#%]*").fullmatch

Handler = Callable[[Exchange], Awaitable[None]]


class ClientConnection(asyncio.Protocol):
    """A timer for each would cost every request, so the server calls `check` on all from time to time."""

    def __init__(self, handler: Handler, connections: set["ClientConnection"]) -> None:
        self._handler, self._connections = handler, connections
        self._parser = httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._receiving: Exchange | None = None
        self._url, self._headers = b"", Headers()
        self._loop = asyncio.get_running_loop()
        self._heard_at = time.monotonic()
        self._head_since: float | None = self._heard_at
        self._blocked_since: float | None = None
        self._framing_bytes = 0  # since the last byte of a body: a head, or a chunk's line, or trailers

    def check(self, now: float, idle_seconds: float, request_seconds: float) -> None:
        if self._exchanges:
            if now - self._exchanges[0].arrival > request_seconds:
                self._exchanges[0].interrupt(504)
            if not self._transport.is_reading():
                self._heard_at = now
        if self._blocked_since:
            if now - self._blocked_since > idle_seconds:
                self._transport.abort()
        elif self._receiving:
            if now - self._heard_at > idle_seconds:
                self._refuse(ApiError(408, f"The request's body stood still for over {idle_seconds:g} s."))
        elif not self._exchanges:
            if self._head_since and now - self._head_since > HEAD_SECONDS:
                self._end_slow_head()
            elif now - self._heard_at > KEEP_ALIVE_SECONDS:
                self._transport.abort()

    def _end_slow_head(self) -> None:
        if self._url:
            self._refuse(ApiError(408, f"The request's headers took over {HEAD_SECONDS:g} s."))
        else:
            # A load balancer opens connections ahead, and would take a 408 for its next request's answer.
            self._transport.close()

    def shut_down(self, at_once: bool) -> None:
        if not self._exchanges:
            self._transport.close()
            return
        self._exchanges[0].keep_alive = False
        if at_once:
            self._exchanges[0].interrupt(503)

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        if self._exchanges:
            self._exchanges[0].interrupt(CLIENT_LEFT)
        del self._parser  # it refers back to this, which would leave both to the collector

    def pause_writing(self) -> None:
        self._blocked_since = time.monotonic()
        if self._exchanges:
            self._exchanges[0].blocked = True

    def resume_writing(self) -> None:
        self._blocked_since = None
        if self._exchanges:
            self._exchanges[0].blocked = False
            self._exchanges[0].wake()

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        if not (self._head_since or self._receiving):
            self._head_since = self._heard_at
        self._framing_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse(ApiError(400, "The request is not valid HTTP."))
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse_head()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is to be parsed again."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 with every POST, and the parser would drop the body.
            method, self._parser = self._parser.get_method(), httptools.HttpRequestParser(self)
            kept = [
                header for header in self._headers if header[0] not in (b"connection", b"proxy-connection")
            ]
            # Parsing the same again would never end.
            if method == b"CONNECT" or len(kept) == len(self._headers):
                raise httptools.HttpParserError from None
            head, self._url, self._headers = (
                b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._url, lines(kept)),
                b"",
                [],
            )
            return head + data[upgrade.args[0] :]
        return b""

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser, url, headers = self._parser, self._url, self._headers
        if self._framing_bytes > MAX_HEAD_BYTES and len(url) + len(lines(headers)) > MAX_HEAD_BYTES:
            self._refuse_head()
        if parser.should_upgrade() or self._transport.is_closing():
            return
        path, query = (url.decode("latin-1"), b"") if _is_plain_path(url) else _split(url)
        exchange = self._receiving = Exchange(
            self._transport,
            _new_id(),
            self._heard_at,
            parser.get_method(),
            path,
            query,
            headers,
            named := dict(headers),
            parser.should_keep_alive(),
            parser.get_http_version() == "1.0",
            b"expect" in named and named[b"expect"].lower() == b"100-continue",
        )
        self._url, self._headers, self._head_since, self._framing_bytes = b"", [], None, 0
        self._exchanges.append(exchange)
        if len(self._exchanges) == 1:
            self._begin(exchange)
        else:
            self._transport.pause_reading()

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if self._receiving:
            self._receiving.add_body(body)

    def on_message_complete(self) -> None:
        if exchange := self._receiving:
            self._receiving, self._framing_bytes, exchange.received = None, 0, True
            self._headers.clear()  # a trailer is no header
            exchange.wake()
            if exchange.answered and not exchange.keep_alive:
                self._transport.close()

    def _begin(self, exchange: Exchange) -> None:
        exchange.blocked = self._blocked_since is not None
        exchange.task = self._loop.create_task(self._answer(exchange))

    async def _answer(self, exchange: Exchange) -> None:
        try:
            # A client that sends many requests and reads no reply must not pile them up here.
            if exchange.blocked:
                await exchange.drained()
            await self._handler(exchange)
        finally:
            exchange.task = None
            self._exchanges.popleft()
            self._heard_at = time.monotonic()
            if self._transport.is_closing() or not (exchange.answered and exchange.keep_alive):
                # Closing on unread bytes resets the connection, and the client would lose its refusal.
                if exchange.answered and not (exchange.received or exchange.expects_continue):
                    self._transport.resume_reading()
                else:
                    self._transport.close()
            else:
                if self._exchanges:
                    self._begin(self._exchanges[0])
                if len(self._exchanges) <= 1:
                    self._transport.resume_reading()

    def _refuse_head(self) -> None:
        self._refuse(ApiError(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes."))

    def _refuse(self, error: ApiError) -> None:
        current = self._exchanges[0] if self._exchanges else self._receiving
        if current is None or (current is self._receiving and not current.status):
            send_error(Exchange(self._transport, _new_id()), error)
        self._transport.close()


def _new_id() -> str:
    return getrandbits(96).to_bytes(12).hex()


def _split(url: bytes) -> tuple[str, bytes]:
    """Its path and its query."""
    parts = httptools.parse_url(url)
    return unquote((parts.path or b"").decode("latin-1")), parts.query or b""
