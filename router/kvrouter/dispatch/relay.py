"""Passes a worker's reply to the client as it arrives, at the pace at which the client reads."""

import time
from collections.abc import Callable

from kvrouter.dispatch import sse, usage
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import ErrorReply
from kvrouter.dispatch.headers import for_client
from kvrouter.dispatch.transcript import Transcript
from kvrouter.http.errors import UpstreamError
from kvrouter.http.headers import Headers
from kvrouter.http.upstream import Connection

# Up to these sizes a JSON reply, or an event, is passed on only once it is whole, so that another worker
# can take over cleanly.
MAX_HELD_REPLY_BYTES = 8 << 20
MAX_HELD_EVENT_BYTES = 1 << 20
# /v1/responses sends these before the engine has done anything.
_PREAMBLES = (b"event: response.created\n", b"event: response.in_progress\n")
# These come with the engine's first output, even if that is a failure.
_OPENINGS = (*_PREAMBLES, b"event: message_start\n", b'"role":"assistant","content":""')


async def relay(
    reply: Connection,
    client: Client,
    progress: Callable[[int], None],
    edit: Callable[[bytes], bytes] | None,
    ends_with_done: bool,
) -> None:
    """Calls `progress` with each number of new tokens. Raises UpstreamError or ErrorReply."""
    headers, kind = for_client(reply.headers)
    if reply.status == 200 and kind.startswith(b"text/event-stream"):
        await _relay_events(reply, client, headers, progress, edit, ends_with_done)
        return
    if reply.done:
        chunk = reply.take()
    else:
        chunk = await reply.read_up_to(MAX_HELD_REPLY_BYTES if kind.startswith(b"application/json") else 0)
    if client.status:
        raise ErrorReply(reply.status, headers, chunk)
    if reply.done:
        if usage.was_aborted(chunk):
            raise sse.aborted()
        progress(usage.completion_tokens(chunk))
        client.reply(reply.status, headers, edit(chunk) if edit else chunk)
        return
    client.start(reply.status, headers)
    last = False
    while not last:
        client.write(chunk)
        await client.drained()
        chunk, last = await reply.read_up_to(0), reply.done
    progress(usage.completion_tokens(chunk))
    client.write(edit(chunk) if edit else chunk, True)


async def _relay_events(
    reply: Connection,
    client: Client,
    headers: Headers,
    progress: Callable[[int], None],
    edit: Callable[[bytes], bytes] | None,
    ends_with_done: bool,
) -> None:
    def write(events: bytes) -> None:
        assert client.transcript
        client.tail = events = edit(events) if edit else events
        client.transcript.add(events)
        client.write(events)

    def pass_on(events: bytes) -> bool:
        """Most chunks go from socket to socket this way, which saves waking a task for each."""
        if client.blocked or not events.endswith(b"\n\n") or _may_fail(events):
            return False
        progress(events.count(b"data:") - events.endswith(sse.DONE))
        write(events)
        return True

    partial = opening = b""
    while True:
        chunk, last, failure = partial + reply.take(), reply.done, None
        partial, torn = b"", False
        if not chunk.endswith(b"\n\n") and not (last and (_is_done(chunk) or not ends_with_done)):
            chunk, partial = sse.split_whole(chunk)
            if torn := len(partial) > MAX_HELD_EVENT_BYTES:
                chunk, partial = chunk + partial, b""
        if _may_fail(chunk):
            chunk, failure = sse.cut_at_failure(chunk)
        # An event is about a token; keep-alive comments are none.
        tokens = chunk.count(b"data:") - chunk.endswith(sse.DONE)
        if client.first_token_at is None:
            tokens -= sum(map(chunk.count, _PREAMBLES))
            chunk, opening = _hold_opening(opening, chunk, last and not failure and not ends_with_done)
            client.first_token_at = time.monotonic() if b"data:" in chunk else None
        if chunk or (last and not (failure or ends_with_done)):
            if client.transcript is None:
                client.transcript = Transcript()
                client.start(200, headers)
            write(chunk)
            if torn:
                client.transcript.give_up()
        if tokens > 0:
            progress(tokens)
        # A stream that ends politely but early must not pass for a whole answer.
        if last and not failure and (not ends_with_done or _is_done(client.tail)):
            client.write(b"", True)
            return
        if failure or last:
            raise failure or UpstreamError("the stream ended early")
        await client.drained()
        await reply.readable(None if partial or client.first_token_at is None else pass_on)


def _hold_opening(held: bytes, chunk: bytes, last: bool) -> tuple[bytes, bytes]:
    """What to send and what to hold. Until an answer follows its opening, another worker can start over."""
    if not (last or b"data:" in chunk):
        return chunk, held  # a keep-alive comment
    held += chunk
    answered = held.count(b"data:") > sum(map(held.count, _OPENINGS))
    return (held, b"") if answered or last or len(held) > MAX_HELD_EVENT_BYTES else (b"", held)


def _is_done(events: bytes) -> bool:
    return events.rstrip().endswith((b"data: [DONE]", b"data:[DONE]"))


def _may_fail(events: bytes) -> bool:
    return events.find(b'"error"') >= 0 or events.find(b'"abort"') >= 0 or events.find(sse.NO_REASON) >= 0
