"""One streamed OpenAI request, timed token by token.

It reads through httptools, on a connection of its own: httpx spends about 100 µs on a chunk and more on its
pool, which at thousands of tokens a second would be measured as the server's delay.
"""

import asyncio
import errno
import ssl
import time
from collections.abc import Mapping
from functools import cache
from urllib.parse import urlsplit

import httptools
import msgspec
from msgspec import Struct

from kvrouter_loadtest.reports.measures import Outcome

TIMEOUT_SECONDS = 600
MAX_LINE_BYTES = 1 << 24
MAX_EXPLANATION_BYTES = 2048
# The error of a request that this machine could not send.
OUT_OF_SOCKETS = "client out of file descriptors or ports"


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: tuple[_Choice, ...] | None = None
    usage: _Usage | None = None
    error: object = None


_NO_DELTA = _Delta()
_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _AnswerReader(asyncio.Protocol):
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.times: list[float] = []
        self.usage = _Usage()
        self.error: str | None = None
        self.explanation = b""
        self.ended = asyncio.Event()
        self._status = 200
        self._finished_at: float | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._partial_line = b""

    def end(self, error: str | None) -> None:
        if not self.ended.is_set():
            self.error = error
            if self._status != 200:
                self.error = f"HTTP {self._status}"
            self.ended.set()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.end("malformed response")

    def connection_lost(self, error: Exception | None) -> None:
        self.on_message_complete()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        # Not every server sends [DONE].
        if self._finished_at is not None:
            self._complete()
        self.end("stream cut short")

    def on_body(self, body: bytes) -> None:
        if self._status != 200:
            self.explanation = (self.explanation + body)[:MAX_EXPLANATION_BYTES]
            return
        now = time.monotonic()
        *lines, self._partial_line = (self._partial_line + body).split(b"\n")
        if len(self._partial_line) > MAX_LINE_BYTES:
            self.end("malformed response")
        for line in lines:
            if line.startswith(b"data:"):
                self._on_event(line[5:].strip(), now)

    def _on_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self._complete()
            return
        chunk = _decode_chunk(data)
        if chunk.error is not None:
            self.explanation = data[:MAX_EXPLANATION_BYTES]
            self.end("error event")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            self._on_choice(choice, now)

    def _on_choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta or _NO_DELTA
        text = choice.text
        if text is None:
            text = delta.content
        # A chat opens with an empty chunk for the role. A later one is a token that has no text.
        hidden = text == "" and self.times and not choice.finish_reason
        if text or hidden or delta.reasoning or delta.reasoning_content:
            self.pieces.append(text or "")
            self.times.append(now)
        if choice.finish_reason in ("abort", "error"):
            self.end(f"finish_reason {choice.finish_reason}")
        elif choice.finish_reason:
            self._finished_at = now

    def _complete(self) -> None:
        if not self.times and self._finished_at is not None and self.usage.completion_tokens:
            self.times.append(self._finished_at)  # an answer of special tokens alone
        if self.times:
            self.end(None)
        else:
            self.end("empty answer")


@cache
def tls_context() -> ssl.SSLContext:
    """Shared, because loading the certificates takes tens of milliseconds."""
    return ssl.create_default_context()


async def stream_request(
    url: str,
    body: Mapping[str, object],
    arrival: float,
    *,
    api_key: str | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> tuple[Outcome, str]:
    """The outcome, and the answer's text or the server's reason for giving none.

    `arrival` is on `time.monotonic`. A failure is an outcome too.
    """
    target = urlsplit(url)
    data = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
    authorization = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
    head = (
        f"POST {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\nConnection: close\r\n{authorization}"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    tls = None
    port = target.port or 80
    if target.scheme == "https":
        tls = tls_context()
        port = target.port or 443
    reader = _AnswerReader()
    try:
        async with asyncio.timeout(timeout):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: reader, target.hostname or "", port, ssl=tls
            )
            try:
                transport.write(head.encode() + data)
                await reader.ended.wait()
            finally:
                transport.abort()
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL):
            reader.end(OUT_OF_SOCKETS)
        else:
            reader.end(type(error).__name__)

    usage = reader.usage
    cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens
    output = usage.completion_tokens or len(reader.times)
    outcome = Outcome(arrival, tuple(reader.times), usage.prompt_tokens, cached, output, reader.error)
    return outcome, "".join(reader.pieces) or reader.explanation.decode(errors="replace")
