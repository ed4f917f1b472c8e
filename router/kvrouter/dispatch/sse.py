"""Server-sent events: where they end, what they carry, and which of them report a failure. No I/O."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from kvrouter.dispatch.failures import ErrorReply
from kvrouter.vllm.ranks import REFUSAL

DONE = b"data: [DONE]\n\n"
JSON_HEADERS = [(b"content-type", b"application/json")]
# How an aborted answer ends in Anthropic's form.
NO_REASON = b'"delta":{"stop_reason":null'
_END = re.compile(rb"\n\r?\n")


def split_whole(data: bytes) -> tuple[bytes, bytes]:
    """The whole events, and the start of the next."""
    ends = (at + len(mark) for mark in (b"\n\n", b"\n\r\n") if (at := data.rfind(mark)) >= 0)
    end = max(ends, default=0)
    return data[:end], data[end:]


def events(data: bytes) -> Iterator[bytes]:
    """Joined, they are `data` again."""
    start = 0
    for end in _END.finditer(data):
        yield data[start : end.end()]
        start = end.end()
    if start < len(data):
        yield data[start:]


def payload(event: bytes) -> dict[str, Any] | None:
    """Its data, if that is a JSON object."""
    data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
    try:
        value = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def encode(content: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(content)


def cut_at_failure(data: bytes) -> tuple[bytes, ErrorReply | None]:
    """The events before the first that reports a fault of the worker's, and that fault."""
    start = 0
    for event in events(data):
        content = payload(event) or {}
        error, choices = content.get("error"), content.get("choices")
        if error or content.get("type") in ("error", "response.failed"):
            code = error.get("code") if isinstance(error, dict) else None
            status = code if type(code) is int and 400 <= code < 600 else 500
            if status >= 500 or status == 429 or REFUSAL.search(event):
                detail = error or {"message": "The worker failed.", "type": "server_error", "code": status}
                body = msgspec.json.encode({"error": detail})
                return data[:start], ErrorReply(status, JSON_HEADERS, body, split_whole(data[start:])[0])
        if content.get("type") == "message_delta" and NO_REASON in event:
            return data[:start], aborted()
        for choice in choices if isinstance(choices, list) else ():
            if isinstance(choice, dict) and choice.get("finish_reason") in ("abort", "error"):
                return data[:start], aborted()
        start += len(event)
    return data, None


def aborted() -> ErrorReply:
    """A worker that shuts down or goes to sleep ends its answers with the reason `abort`, under a 200."""
    error = {"message": "The worker aborted the answer.", "type": "server_error", "param": None, "code": 502}
    return ErrorReply(502, JSON_HEADERS, msgspec.json.encode({"error": error}))
