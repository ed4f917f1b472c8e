"""Passes a worker's reply to the client as it arrives, at the pace at which the client reads."""

import time
from collections.abc import Callable

from starlette.types import Send

from kvrouter.dispatch import sse, usage
from kvrouter.dispatch.failures import ErrorReply
from kvrouter.dispatch.headers import find, for_client
from kvrouter.dispatch.transcript import Transcript
from kvrouter.dispatch.upstream import Connection, Headers, UpstreamError

# Up to these sizes a JSON reply, or an event, is passed on only once it is whole, so that another worker
# can take over cleanly.
MAX_HELD_REPLY_BYTES = 8 << 20
MAX_HELD_EVENT_BYTES = 1 << 20
# /v1/responses sends these before the engine has done anything.
_PREAMBLES = (b"event: response.created\n", b"event: response.in_progress\n")
# These come with the engine's first output, even if that is a failure.
_OPENINGS = (*_PREAMBLES, b"event: message_start\n", b'"role":"assistant","content":""')


class Client:
    """The client's end of one request, and how far its reply has come."""

    __slots__ = ("first_token_at", "send", "status", "tail", "transcript")

    def __init__(self, send: Send) -> None:
        self.send = send
        self.status = 0  # until the reply has started
        self.first_token_at: float | None = None
        self.transcript: Transcript | None = None  # once an event stream has started
        self.tail = b""  # the last bytes of that

    async def start(self, status: int, headers: Headers) -> None:
        self.status = status
        await self.send({"type": "http.response.start", "status": status, "headers": headers})

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self.start(status, [*_unsized(headers), (b"content-length", b"%d" % len(body))])
        await self.send({"type": "http.response.body", "body": body})

    async def end_stream(self, events: bytes) -> None:
        gap = b"\n\n" if sse.split_whole(self.tail)[1] else b""
        await self.send({"type": "http.response.body", "body": gap + events})


async def relay(
    reply: Connection,
    client: Client,
    progress: Callable[[int], None],
    edit: Callable[[bytes], bytes] | None,
    ends_with_done: bool,
) -> None:
    """Calls `progress` with each number of new tokens. Raises UpstreamError or ErrorReply."""
    headers = for_client(reply.headers)
    kind = b"" if find(headers, b"content-encoding") else find(headers, b"content-type")
    if reply.status == 200 and kind.startswith(b"text/event-stream"):
        await _relay_events(reply, client, _unsized(headers), progress, edit, ends_with_done)
        return
    chunk = await reply.read_up_to(MAX_HELD_REPLY_BYTES if kind.startswith(b"application/json") else 0)
    if client.status:
        raise ErrorReply(reply.status, headers, chunk)
    if reply.done:
        if usage.was_aborted(chunk):
            raise sse.aborted()
        progress(usage.completion_tokens(chunk))
        await client.reply(reply.status, headers, edit(chunk) if edit else chunk)
        return
    await client.start(reply.status, _unsized(headers) if edit else headers)
    last = False
    while not last:
        await client.send({"type": "http.response.body", "body": chunk, "more_body": True})
        chunk, last = await reply.read_up_to(0), reply.done
    progress(usage.completion_tokens(chunk))
    await client.send({"type": "http.response.body", "body": edit(chunk) if edit else chunk})


async def _relay_events(
    reply: Connection,
    client: Client,
    headers: Headers,
    progress: Callable[[int], None],
    edit: Callable[[bytes], bytes] | None,
    ends_with_done: bool,
) -> None:
    send, partial, opening = client.send, b"", b""
    while True:
        chunk, last, failure = partial + reply.take(), reply.done, None
        partial, torn = b"", False
        if not chunk.endswith(b"\n\n") and not (last and (_is_done(chunk) or not ends_with_done)):
            chunk, partial = sse.split_whole(chunk)
            if torn := len(partial) > MAX_HELD_EVENT_BYTES:
                chunk, partial = chunk + partial, b""
        if b'"error"' in chunk or b'"abort"' in chunk or (not ends_with_done and sse.NO_REASON in chunk):
            chunk, failure = sse.cut_at_failure(chunk)
        # An event is about a token; keep-alive comments are none.
        tokens = chunk.count(b"data:")
        if client.first_token_at is None:
            tokens -= sum(map(chunk.count, _PREAMBLES))
            chunk, opening = _hold_opening(opening, chunk, last and not failure and not ends_with_done)
            client.first_token_at = time.monotonic() if b"data:" in chunk else None
        if tokens > 0:
            progress(tokens)
        if chunk or (last and not (failure or ends_with_done)):
            if (transcript := client.transcript) is None:
                transcript = client.transcript = Transcript()
                await client.start(200, headers)
            client.tail = chunk = edit(chunk) if edit else chunk
            transcript.add(chunk)
            if torn:
                transcript.give_up()
        # A stream that ends politely but early must not pass for a whole answer.
        if last and not failure and (not ends_with_done or _is_done(client.tail)):
            await send({"type": "http.response.body", "body": chunk})
            return
        if chunk:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if failure or last:
            raise failure or UpstreamError("the stream ended early")
        await reply.readable()


def _hold_opening(held: bytes, chunk: bytes, last: bool) -> tuple[bytes, bytes]:
    """What to send and what to hold. Until an answer follows its opening, another worker can start over."""
    if not (last or b"data:" in chunk):
        return chunk, held  # a keep-alive comment
    held += chunk
    answered = held.count(b"data:") > sum(map(held.count, _OPENINGS))
    return (held, b"") if answered or last or len(held) > MAX_HELD_EVENT_BYTES else (b"", held)


def _is_done(events: bytes) -> bool:
    return events.rstrip().endswith((b"data: [DONE]", b"data:[DONE]"))


def _unsized(headers: Headers) -> Headers:
    return [header for header in headers if header[0] != b"content-length"]
