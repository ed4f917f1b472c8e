"""Anthropic's Messages."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from kvrouter.http import sse
from kvrouter.http.errors import HttpError
from kvrouter.protocols.body import REMOVE
from kvrouter.protocols.events import Delta, Event, Failed, Finished, KeepAlive, Opened, Other, Usage
from kvrouter.protocols.generation import GenerationRequest
from kvrouter.protocols.pooling import TokenizeRequest
from kvrouter.protocols.prompts import BILLING_HEADER, Chat, Json, chat_tool, chat_tool_call
from kvrouter.protocols.replies import ABORTED, StreamReader, error_status, parse, token_count

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class _Usage(Struct):
    output_tokens: Any = None


class _Delta(Struct):
    type: str = ""
    stop_reason: Any = None


class _Payload(Struct):
    """A whole message, or one event of a stream."""

    type: str = ""
    stop_reason: Any = None
    delta: _Delta | None = None
    usage: _Usage | None = None
    error: Raw = Raw(b"null")


_PAYLOAD = msgspec.json.Decoder(_Payload)
_ANY = msgspec.json.Decoder()


def _error_body(error: HttpError) -> bytes:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    detail = {"type": _ERROR_TYPES.get(error.status, usual), "message": error.message}
    return msgspec.json.encode({"type": "error", "error": detail})


class MessagesRequest(GenerationRequest):
    converted = True

    @property
    def needs_tokenizer(self) -> bool:
        return True

    def prompt(self) -> Chat:
        """The chat request that vLLM makes of it."""
        body = self.body
        messages = _system_messages(body.get("system", ""), leading=True)
        for message in body.get("messages"):
            messages += _from_message(message["role"], message["content"])
        effort = body.get("output_config", {}).get("effort")
        if body.get("thinking", {}).get("type") == "disabled":
            effort = "none"
        return Chat(
            messages=messages,
            tools=[chat_tool(tool, "input_schema") for tool in body.get("tools", ())] or None,
            reasoning_effort=effort,
            chat_template_kwargs=body.get("chat_template_kwargs"),
        )

    def _prefill_changes(self, request_id: str) -> dict[str, object]:
        changes = super()._prefill_changes(request_id)
        thinking = self.body.get("thinking")
        if isinstance(thinking, dict) and "budget_tokens" in thinking:
            changes["thinking"] = REMOVE  # a budget must be under the limit, and does not change the prompt
        return changes

    def stream_reader(self, cached_tokens: int | None = None) -> StreamReader:
        return _Reader()

    def read_reply(self, reply: bytes) -> list[Event]:
        message = parse(_PAYLOAD, reply) or _Payload()
        if message.type == "error":
            return [Failed(b"", error_status(parse(_ANY, message.error)), reply)]
        if message.type == "message" and message.stop_reason is None:
            return [ABORTED]
        output_tokens = _output_tokens(message)
        return [] if output_tokens is None else [Usage(b"", output_tokens)]

    @classmethod
    def error_body(cls, error: HttpError) -> bytes:
        return _error_body(error)

    @classmethod
    def error_event(cls, error: HttpError) -> bytes:
        return sse.frame(_error_body(error), "error")


class CountTokensRequest(TokenizeRequest):
    @classmethod
    def error_body(cls, error: HttpError) -> bytes:
        return _error_body(error)


class _Reader(StreamReader):
    def __init__(self) -> None:
        super().__init__()
        self._has_tool_call = False

    def read(self, frame: bytes, name: str, data: bytes) -> list[Event]:
        event = parse(_PAYLOAD, data) or _Payload()
        delta = event.delta or _Delta()
        match event.type or name:
            case "content_block_delta" if delta.type != "signature_delta":
                self._has_tool_call |= delta.type == "input_json_delta"
                return [Delta(frame)]
            case "message_start":
                return [Opened(frame)]
            case "message_delta" if delta.stop_reason is None:
                return [ABORTED]
            case "message_delta" if (output_tokens := _output_tokens(event)) is not None:
                return [Usage(frame, output_tokens, has_hidden_tokens=self._has_tool_call)]
            case "message_stop":
                return [Finished(frame)]
            case "error":
                return [Failed(frame, error_status(parse(_ANY, event.error)), data)]
            case "ping":
                return [KeepAlive(frame)]
        return [Other(frame)]


def _output_tokens(payload: _Payload) -> int | None:
    return token_count(payload.usage.output_tokens) if payload.usage else None


def _from_message(role: str, content: str | list[Json]) -> list[Json]:
    if role == "system":
        return _system_messages(content, leading=False)
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    return list(_from_blocks(role, content))


def _system_messages(content: str | list[Json], *, leading: bool) -> list[Json]:
    if not isinstance(content, str):
        texts = [block.get("text") or "" for block in content if block["type"] == "text"]
        content = "".join(text for text in texts if not text.startswith(BILLING_HEADER))
    elif not leading and content.startswith(BILLING_HEADER):
        return []
    return [{"role": "system", "content": content}] if content else []


def _from_blocks(role: str, blocks: list[Json]) -> Iterator[Json]:
    """Tool results become messages of their own, before the rest."""
    message: Json = {"role": role}
    parts = []
    for block in blocks:
        match block["type"]:
            case "text" if block["text"]:
                parts.append({"type": "text", "text": block["text"]})
            case "image":
                parts.append(_image(block))
            case "thinking":
                message["reasoning"] = message.get("reasoning", "") + block["thinking"]
            case "tool_use":
                call = chat_tool_call(block["id"], block["name"], json.dumps(block.get("input") or {}))
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                yield from _tool_result(block)
    if len(parts) == 1 and "text" in parts[0]:
        message["content"] = parts[0]["text"]
    elif parts:
        message["content"] = parts
    if parts or role != "user":
        yield message


def _tool_result(block: Json) -> Iterator[Json]:
    items = block.get("content") or ""
    if isinstance(items, str):
        items = [{"type": "text", "text": items}]
    text = "\n".join(item["text"] for item in items if item["type"] == "text")
    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}
    images = [_image(item) for item in items if item["type"] == "image"]
    if images:
        yield {"role": "user", "content": images}


def _image(block: Json) -> Json:
    source = block["source"]
    inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {"type": "image_url", "image_url": {"url": source.get("url", inline)}}
