"""Passes a worker's reply to the client as it arrives, at the pace at which the client reads."""

from kvrouter.dispatch.answer import Answer
from kvrouter.dispatch.driver import Driver
from kvrouter.dispatch.failures import RETRIED_STATUSES, Aborted, ErrorReply
from kvrouter.dispatch.headers import for_client
from kvrouter.dispatch.transcript import Transcript
from kvrouter.http.errors import UpstreamError
from kvrouter.http.headers import JSON_HEADERS, readable_type
from kvrouter.http.upstream import Connection
from kvrouter.protocols.continuation import can_be_continued
from kvrouter.protocols.events import Delta, Event, Failed, Finished, KeepAlive, Opened, Usage
from kvrouter.protocols.replies import StreamReader
from kvrouter.protocols.request import ApiRequest
from kvrouter.vllm.ranks import is_rank_refusal

# Up to this size a JSON reply, or all that precedes a stream's first token, is held back. Until it goes
# out, another worker can take over unseen.
MAX_HELD_BYTES = 8 << 20
# Of a larger JSON reply only the end is read, for its usage.
TAIL_BYTES = 64 << 10


async def relay(
    reply: Connection, request: ApiRequest, answer: Answer, driver: Driver, cached_tokens: int | None
) -> None:
    """Raises UpstreamError or ErrorReply."""
    kind = readable_type(reply.headers)
    is_stream = reply.status == 200 and kind.startswith(b"text/event-stream")
    if is_stream and (reader := request.stream_reader(cached_tokens)):
        if answer.transcript is None and can_be_continued(request):
            answer.transcript = Transcript()
        await _StreamRelay(reply, reader, answer, driver).run()
        return
    is_json = kind.startswith(b"application/json")
    body = reply.take()
    if is_json and not reply.done:
        body += await reply.read_up_to(MAX_HELD_BYTES - len(body))
    if answer.headers_sent:
        raise ErrorReply(reply.status, for_client(reply.headers), body)
    if not reply.done:
        tail = await _relay_all_but_tail(reply, body, answer, TAIL_BYTES if is_json else 0)
        usage, tail = request.read_tail(tail, cached_tokens)
        _count(usage, answer, driver)
        answer.writer.write(tail, last=True)
        return
    if reply.status == 200:
        _count(request.read_reply(body), answer, driver)
        if cached_tokens is not None:
            body = request.with_cached_tokens(body, cached_tokens)
    answer.reply(reply.status, for_client(reply.headers), body)


async def _relay_all_but_tail(reply: Connection, held: bytes, answer: Answer, tail_bytes: int) -> bytes:
    """For a reply that is too large to hold, or unreadable. Returns at least its last `tail_bytes`."""
    answer.begun = True
    answer.start(reply.status, for_client(reply.headers))
    while not reply.done or reply.unread_bytes:
        cut = max(len(held) - tail_bytes, 0)
        answer.writer.write(held[:cut])
        await answer.writer.drained()
        held = held[cut:] + await reply.read_up_to(0)
    return held


def _count(events: list[Event], answer: Answer, driver: Driver) -> None:
    """Raises ErrorReply."""
    output_tokens = 0
    for event in events:
        if isinstance(event, Failed):
            raise as_error(event)
        if isinstance(event, Usage):
            output_tokens = event.output_tokens
    driver.counted(output_tokens, all_streamed=False)
    answer.output_tokens = output_tokens


def as_error(failed: Failed) -> ErrorReply:
    if not failed.body:
        return Aborted()
    return ErrorReply(failed.status, JSON_HEADERS, failed.body, failed.data)


class _StreamRelay:
    """Chunks go from socket to socket in the connection's callback. The task wakes only to wait or to end."""

    def __init__(self, reply: Connection, reader: StreamReader, answer: Answer, driver: Driver) -> None:
        self._reply = reply
        self._reader = reader
        self._answer = answer
        self._driver = driver
        self._unsent = b""
        self._usage: Usage | None = None

    async def run(self) -> None:
        answer = self._answer
        cause = UpstreamError("the stream ended early")
        try:
            try:
                while not await self._reply.pipe(self._take):
                    await answer.writer.drained()
            except UpstreamError as error:
                cause = error
            self._pass_on(self._reader.end())
        except ErrorReply:
            self._flush()  # what came before the failure
            raise
        finally:
            if answer.begun:
                answer.output_tokens += self._driver.output_tokens
        # A stream that ends politely but early must not pass for a whole answer.
        if not answer.finished:
            raise cause
        answer.writer.write(b"", last=True)

    def _take(self, chunk: bytes) -> bool:
        """False if the client must catch up first."""
        self._pass_on(self._reader.feed(chunk))
        return not self._answer.writer.blocked

    def _pass_on(self, events: list[Event]) -> None:
        timed = False
        for event in events:
            if isinstance(event, Delta):
                if not timed:  # deltas that come together have no gap between them
                    self._answer.add_output()
                    timed = True
                self._driver.streamed(1)
                self._unsent += event.data
            else:
                self._handle(event)
        self._flush()

    def _handle(self, event: Event) -> None:
        answer = self._answer
        if isinstance(event, KeepAlive) and not answer.begun:
            if not answer.is_stream:
                self._send_headers()
            answer.writer.write(event.data)
            return
        if isinstance(event, Failed) and not answer.finished:
            if event.status in RETRIED_STATUSES or is_rank_refusal(event.body):
                raise as_error(event)
            answer.error_status = event.status  # the request itself is at fault
        elif answer.error_status:
            return  # the error's data has closed the stream
        if isinstance(event, Opened):
            self._driver.streamed(0)
        elif isinstance(event, Usage):
            self._usage = event
        elif isinstance(event, Finished | Failed):
            answer.begun = True
            answer.finished = True
            if usage := self._usage:
                self._driver.counted(usage.output_tokens, all_streamed=not usage.has_hidden_tokens)
        self._unsent += event.data
        if len(self._unsent) > MAX_HELD_BYTES:
            answer.begun = True

    def _flush(self) -> None:
        answer = self._answer
        data = self._unsent
        if not (answer.begun and data):
            return
        self._unsent = b""
        if not answer.is_stream:
            self._send_headers()
        if answer.transcript:
            answer.transcript.add(data)
        answer.writer.write(data)

    def _send_headers(self) -> None:
        self._answer.is_stream = True
        self._answer.start(200, for_client(self._reply.headers))
