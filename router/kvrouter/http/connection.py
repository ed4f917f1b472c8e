"""A client's HTTP/1.1 connection, on httptools' parser. Unlike ASGI, it lets a chunk pass without a task."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable
from random import getrandbits
from typing import Protocol
from urllib.parse import unquote

import httptools

from kvrouter.http.errors import HttpError
from kvrouter.http.exchange import CLIENT_LEFT, Exchange
from kvrouter.http.headers import Headers, RequestHead, lines

HEAD_SECONDS = 10.0
MAX_HEAD_BYTES = 64 << 10
# Longer than clients and load balancers keep an idle connection (Google's: 600 s), so they close it first.
KEEP_ALIVE_SECONDS = 650


class Handler(Protocol):
    def handle(self, exchange: Exchange) -> Awaitable[None]: ...

    def refuse(self, exchange: Exchange, error: HttpError) -> None:
        """Answer a request that cannot be read to its end."""


class ClientConnection(asyncio.Protocol):
    """A timer for each would cost every request, so the server calls `check` on all from time to time."""

    def __init__(self, handler: Handler, connections: set["ClientConnection"]) -> None:
        self._handler = handler
        self._connections = connections
        self._parser = httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._receiving: Exchange | None = None
        self._url = b""
        self._headers: Headers = []
        self._loop = asyncio.get_running_loop()
        self._heard_at = time.monotonic()
        self._head_since: float | None = self._heard_at
        self._blocked_since: float | None = None
        self._framing_bytes = 0  # since the last byte of a body: a head, or a chunk's line, or trailers

    def check(self, now: float, idle_seconds: float, request_seconds: float) -> None:
        if self._exchanges:
            if now - self._exchanges[0].head.arrival > request_seconds:
                self._exchanges[0].interrupt(504)
            if not self._transport.is_reading():
                self._heard_at = now
        if self._blocked_since:
            if now - self._blocked_since > idle_seconds:
                self._transport.abort()
        elif self._receiving:
            if now - self._heard_at > idle_seconds:
                self._refuse(HttpError(408, f"The request's body stood still for over {idle_seconds:g} s."))
        elif not self._exchanges:
            if self._head_since and now - self._head_since > HEAD_SECONDS:
                self._end_slow_head()
            elif now - self._heard_at > KEEP_ALIVE_SECONDS:
                self._transport.abort()

    def _end_slow_head(self) -> None:
        if self._url:
            self._refuse(HttpError(408, f"The request's headers took over {HEAD_SECONDS:g} s."))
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
            self._refuse(HttpError(400, "The request is not valid HTTP."))
        if self._framing_bytes > MAX_HEAD_BYTES:
            self._refuse_head()

    def _parse(self, data: bytes) -> bytes:
        """Returns what is to be parsed again."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._without_upgrade() + data[upgrade.args[0] :]
        return b""

    def _without_upgrade(self) -> bytes:
        """The head again. Java's client offers HTTP/2 with every POST, and the parser would drop the body."""
        method = self._parser.get_method()
        self._parser = httptools.HttpRequestParser(self)
        kept = [header for header in self._headers if header[0] not in (b"connection", b"proxy-connection")]
        # Parsing the same again would never end.
        if method == b"CONNECT" or len(kept) == len(self._headers):
            raise httptools.HttpParserError
        head = b"%b %b HTTP/1.1\r\n%b\r\n" % (method, self._url, lines(kept))
        self._url = b""
        self._headers = []
        return head

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        parser = self._parser
        url = self._url
        headers = self._headers
        if self._framing_bytes > MAX_HEAD_BYTES and len(url) + len(lines(headers)) > MAX_HEAD_BYTES:
            self._refuse_head()
        if parser.should_upgrade() or self._transport.is_closing():
            return
        parts = httptools.parse_url(url)
        path = unquote((parts.path or b"").decode("latin-1"))
        named = dict(headers)
        head = RequestHead(
            _new_id(), self._heard_at, parser.get_method(), path, parts.query or b"", headers, named
        )
        exchange = Exchange(
            self._transport,
            head,
            keep_alive=parser.should_keep_alive(),
            old_http=parser.get_http_version() == "1.0",
            expects_continue=named.get(b"expect", b"").lower() == b"100-continue",
        )
        self._receiving = exchange
        self._url = b""
        self._headers = []
        self._head_since = None
        self._framing_bytes = 0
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
            self._receiving = None
            self._framing_bytes = 0
            exchange.received = True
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
            await self._handler.handle(exchange)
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
        self._refuse(HttpError(431, f"The request's headers are over {MAX_HEAD_BYTES} bytes."))

    def _refuse(self, error: HttpError) -> None:
        current = self._exchanges[0] if self._exchanges else self._receiving
        if current is None or (current is self._receiving and not current.status):
            head = current.head if current else RequestHead(_new_id())
            self._handler.refuse(Exchange(self._transport, head), error)
        self._transport.close()


def _new_id() -> str:
    return getrandbits(96).to_bytes(12).hex()
