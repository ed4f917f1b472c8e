"""One streamed OpenAI request, timed token by token.

It reads through httptools, on a connection of its own: httpx spends about 100 µs on a chunk and more on its
pool, which at thousands of tokens a second would be measured as the server's delay.
"""

import asyncio
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

import httptools
import msgspec
from msgspec import Struct

from kvrouter_loadtest.measures import Outcome

TIMEOUT_SECONDS = 600
MAX_LINE_BYTES = 1 << 24


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: tuple[_Choice, ...] = ()
    usage: _Usage | None = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _AnswerReader(asyncio.Protocol):
    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.times: list[float] = []
        self.usage = _Usage()
        self.error: str | None = None
        self.ended = asyncio.Event()
        self._parser = httptools.HttpResponseParser(self)
        self._partial_line = b""

    def end(self, error: str | None) -> None:
        if not self.ended.is_set():
            self.error = error
            self.ended.set()

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.end("malformed response")

    def connection_lost(self, error: Exception | None) -> None:
        self.on_message_complete()

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self.end(f"HTTP {status}")

    def on_message_complete(self) -> None:
        self.end("stream cut short")

    def on_body(self, body: bytes) -> None:
        now = time.monotonic()
        *lines, self._partial_line = (self._partial_line + body).split(b"\n")
        if len(self._partial_line) > MAX_LINE_BYTES:
            self.end("malformed response")
        for line in lines:
            if line.startswith(b"data:"):
                self._on_event(line[5:].strip(), now)

    def _on_event(self, data: bytes, now: float) -> None:
        if data == b"[DONE]":
            self.end(None if self.times else "empty answer")
            return
        chunk = _decode_chunk(data)
        if chunk.error is not None:
            self.end("error event")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices:
            delta = choice.delta or _Delta()
            # A chat's first chunk has only the role: it is not a token.
            if (text := choice.text or delta.content or "") or delta.reasoning:
                self.pieces.append(text)
                self.times.append(now)


async def stream_request(
    url: str, body: Mapping[str, object], arrival: float, *, api_key: str | None = None
) -> tuple[Outcome, str]:
    """The outcome and the answer's text. `arrival` is on `time.monotonic`. A failure is an outcome too."""
    target = urlsplit(url)
    data = msgspec.json.encode({**body, "stream": True, "stream_options": {"include_usage": True}})
    authorization = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
    head = (
        f"POST {target.path} HTTP/1.1\r\nHost: {target.netloc}\r\nConnection: close\r\n{authorization}"
        f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    reader, secure = _AnswerReader(), target.scheme == "https"
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: reader,
                target.hostname or "",
                target.port or (443 if secure else 80),
                ssl=secure or None,
            )
            try:
                transport.write(head.encode() + data)
                await reader.ended.wait()
            finally:
                transport.close()
    except OSError as error:
        reader.end(type(error).__name__)

    usage = reader.usage
    cached = (usage.prompt_tokens_details or _PromptDetails()).cached_tokens or 0
    output = usage.completion_tokens or len(reader.times)
    outcome = Outcome(arrival, tuple(reader.times), usage.prompt_tokens, cached, output, reader.error)
    return outcome, "".join(reader.pieces)
