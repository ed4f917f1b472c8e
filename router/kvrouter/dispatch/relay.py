"""Passes a worker's reply to the client as it arrives, at the pace at which the client reads."""

import time
from collections.abc import Callable

from starlette.types import Send

from kvrouter.dispatch import usage
from kvrouter.dispatch.headers import find, for_client
from kvrouter.dispatch.upstream import Connection, Headers, UpstreamError

# For a reply that must be held whole, to correct it.
MAX_HELD_BYTES = 1 << 29
# /v1/responses sends these before the engine has done anything.
_PREAMBLE_EVENTS = (b"event: response.created\n", b"event: response.in_progress\n")


class Client:
    """The client's end of one request, and how far its reply has come."""

    __slots__ = ("event_stream", "first_token_at", "send", "status", "tail")

    def __init__(self, send: Send) -> None:
        self.send = send
        self.status = 0  # until the reply has started
        self.first_token_at: float | None = None
        self.event_stream = False  # and in plain bytes, so that an event can be added to it
        self.tail = b""

    async def start(self, status: int, headers: Headers) -> None:
        self.status = status
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        headers = [header for header in headers if header[0] != b"content-length"]
        await self.start(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.send({"type": "http.response.body", "body": body})


async def relay(
    reply: Connection,
    client: Client,
    progress: Callable[[int], None],
    cached_tokens: int | None,
    ends_with_done: bool,
) -> None:
    """Calls `progress` with each number of new tokens. A `cached_tokens` replaces the worker's figure."""
    headers = for_client(reply.headers)
    if find(headers, b"content-type").startswith(b"text/event-stream") and not find(
        headers, b"content-encoding"
    ):
        await client.start(reply.status, [header for header in headers if header[0] != b"content-length"])
        client.event_stream = True
        corrector = None if cached_tokens is None else usage.StreamCorrector(cached_tokens)
        await _relay_events(reply, client, progress, corrector, ends_with_done and reply.status == 200)
    elif cached_tokens is not None:
        body = await reply.read_all(MAX_HELD_BYTES)
        progress(usage.completion_tokens(body))
        await client.reply(reply.status, headers, usage.with_cached_tokens(body, cached_tokens))
    else:
        await client.start(reply.status, headers)
        while True:
            chunk, last = reply.take(), reply.done
            if last:
                progress(usage.completion_tokens(chunk))
            await client.send({"type": "http.response.body", "body": chunk, "more_body": not last})
            if last:
                return
            await reply.readable()


async def _relay_events(
    reply: Connection,
    client: Client,
    progress: Callable[[int], None],
    corrector: usage.StreamCorrector | None,
    ends_with_done: bool,
) -> None:
    send = client.send
    while True:
        chunk, last = reply.take(), reply.done
        # An event is about a token; keep-alive comments are none.
        events = chunk.count(b"data:")
        if events and client.first_token_at is None:
            events -= sum(map(chunk.count, _PREAMBLE_EVENTS))
            client.first_token_at = time.monotonic() if events > 0 else None
        if events > 0:
            progress(events)
        if corrector is not None:
            chunk = corrector.feed(chunk, last)
        client.tail = chunk if len(chunk) > 16 else client.tail[-16:] + chunk
        # A stream that ends politely but early must not pass for a whole answer.
        cut_short = last and ends_with_done and not client.tail.rstrip().endswith(b"[DONE]")
        await send({"type": "http.response.body", "body": chunk, "more_body": cut_short or not last})
        if cut_short:
            raise UpstreamError("the stream ended early")
        if last:
            return
        await reply.readable()
