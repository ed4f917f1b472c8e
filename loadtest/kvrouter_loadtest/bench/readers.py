"""Reads a streamed answer in each API's form, and notes when its tokens came."""

import asyncio
import time
from typing import Any

import httptools
import msgspec
from msgspec import Struct

from kvrouter_loadtest.bench.retry_after import read_retry_after

MAX_LINE_BYTES = 1 << 24
MAX_EXPLANATION_BYTES = 2048
_RETRY_HEADERS = (b"retry-after", b"retry-after-ms", b"x-should-retry")


class _Delta(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class PromptDetails(Struct):
    cached_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: PromptDetails | None = None


class _Chunk(Struct):
    choices: tuple[_Choice, ...] | None = None
    usage: Usage | None = None
    error: object = None


_NO_DELTA = _Delta()
_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class AnswerReader(asyncio.Protocol):
    """Of a chat or a completion."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.times: list[float] = []
        self.usage = Usage()
        self.error: str | None = None
        self.explanation = b""
        self.ended = asyncio.Event()
        # A failure before any response is worth another try; one within a stream is not.
        self.retry_after: float | None = 0.0
        self._headers: dict[str, str] = {}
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

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _RETRY_HEADERS:
            self._headers[name.decode()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        self.retry_after = None
        if self._status != 200:
            self.retry_after = read_retry_after(self._status, self._headers)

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


class _NamedEventsReader(AnswerReader):
    def _on_event(self, data: bytes, now: float) -> None:
        event = msgspec.json.decode(data)
        if event.get("error") or event["type"] in ("error", "response.failed"):
            self.explanation = data[:MAX_EXPLANATION_BYTES]
            self.end("error event")
        else:
            self._read(event, now)

    def _read(self, event: dict[str, Any], now: float) -> None:
        raise NotImplementedError

    def _add(self, text: str, now: float) -> None:
        self.pieces.append(text)
        self.times.append(now)


class MessagesReader(_NamedEventsReader):
    def _read(self, event: dict[str, Any], now: float) -> None:
        match event:
            case {"delta": {"type": "text_delta" | "thinking_delta"} as delta}:
                self._add(delta.get("text", ""), now)
            case {"type": "message_delta", "usage": usage}:
                cached = usage.get("cache_read_input_tokens")
                written = usage.get("cache_creation_input_tokens") or 0
                prompt_tokens = (usage.get("input_tokens") or 0) + (cached or 0) + written
                self.usage = Usage(prompt_tokens, usage["output_tokens"], PromptDetails(cached))
            case {"type": "message_stop"}:
                self._finished_at = now
                self._complete()


class ResponsesReader(_NamedEventsReader):
    def _read(self, event: dict[str, Any], now: float) -> None:
        match event["type"]:
            case "response.output_text.delta":
                self._add(event["delta"], now)
            case "response.reasoning_text.delta":
                self._add("", now)
            case "response.completed" | "response.incomplete":
                usage = event["response"]["usage"]
                cached = usage.get("input_tokens_details", {}).get("cached_tokens")
                self.usage = Usage(usage["input_tokens"], usage["output_tokens"], PromptDetails(cached))
                self._finished_at = now
                self._complete()
