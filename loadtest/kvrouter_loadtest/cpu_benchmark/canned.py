"""Workers and clients that cost next to nothing, so that the router between them is what is measured."""

import asyncio
import json
from collections.abc import Iterator
from urllib.parse import urlsplit

import httptools

CHUNKS = 300
CHUNK_SECONDS = 0.01

_ENVELOPE = {"id": "chatcmpl-0123456789abcdef", "created": 1, "model": "m"}
_USAGE = {"prompt_tokens": 50, "total_tokens": 51, "completion_tokens": 1}
_CHOICE = {"index": 0, "logprobs": None, "finish_reason": None}
_METRICS = (
    b"""vllm:num_requests_running{engine="0"} 0
vllm:num_requests_waiting{engine="0"} 0
vllm:kv_cache_usage_perc{engine="0"} 0
vllm:cache_config_info{block_size="16",num_gpu_blocks="27000"} 1
"""
    + b'vllm:request_queue_time_seconds_bucket{engine="0",le="0.3",model_name="m"} 0.0\n' * 700
)


def _reply(body: bytes, status: bytes = b"200 OK") -> bytes:
    return b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        len(body),
        body,
    )


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


_ANSWER = _reply(
    json.dumps(
        {**_ENVELOPE, "choices": [{**_CHOICE, "message": {"content": "Hi"}}], "usage": _USAGE}
    ).encode()
)
_TOKEN = _chunk(
    b"data: %b\n\n"
    % json.dumps({**_ENVELOPE, "choices": [{**_CHOICE, "delta": {"content": " word"}}]}).encode()
)
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


class CannedWorker(asyncio.Protocol):
    def __init__(self, tokenizer: str) -> None:
        models = json.dumps({"object": "list", "data": [{"id": "m", "root": tokenizer}]}).encode()
        self._pages = {b"/health": b"", b"/metrics": _METRICS, b"/v1/models": models}
        self._parser = httptools.HttpRequestParser(self)
        self._path = self._body = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path, self._body = url, b""

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not self._body:
            page = self._pages.get(self._path)
            self._transport.write(_reply(b"{}", b"404 Not Found") if page is None else _reply(page))
        elif b'"stream":true' in self._body:
            self._transport.write(_STREAM_HEAD)
            self._stream(CHUNKS - 1)
        else:
            self._transport.write(_ANSWER)

    def _stream(self, left: int) -> None:
        """Paced as a GPU paces them, so that a slow router cannot save work by reading many at once."""
        if self._transport.is_closing():
            return
        if left:
            self._transport.write(_TOKEN)
            asyncio.get_running_loop().call_later(CHUNK_SECONDS, self._stream, left - 1)
        else:
            self._transport.write(_chunk(b"data: [DONE]\n\n") + _chunk(b""))


class _Reply:
    def __init__(self) -> None:
        self.body = bytearray()
        self.on_body = self.body.extend
        self.complete = False

    def on_message_complete(self) -> None:
        self.complete = True


async def send_chats(url: str, numbers: Iterator[int], *, stream: bool) -> None:
    """One connection's share of the requests, one after another. Raises if any answer is not whole."""
    parts = urlsplit(url)
    reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\n"
    for number in numbers:
        body = (
            b'{"model":"m","messages":[{"role":"system","content":"You are a helpful assistant."},'
            b'{"role":"user","content":"Question %d: what is the capital of France, and why?"}],'
            b'"max_tokens":%d,"stream":%b}' % (number, CHUNKS, b"true" if stream else b"false")
        )
        writer.write(head + b"content-length: %d\r\n\r\n%b" % (len(body), body))
        reply = _Reply()
        parser = httptools.HttpResponseParser(reply)
        while not reply.complete and (data := await reader.read(1 << 16)):
            parser.feed_data(data)
        if not (reply.body.count(b"data:") == CHUNKS if stream else b'"usage"' in reply.body):
            raise RuntimeError(f"{url} answered {parser.get_status_code()}: {bytes(reply.body[-200:])!r}")
    writer.close()
