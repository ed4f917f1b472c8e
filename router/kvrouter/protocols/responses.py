"""OpenAI's Responses."""

import re
from typing import Any, Self

import msgspec
from msgspec import Raw, Struct

from kvrouter.http import sse
from kvrouter.http.errors import HttpError
from kvrouter.http.headers import RequestHead
from kvrouter.protocols.body import Body
from kvrouter.protocols.events import Delta, Event, Finished, Opened, Other, Usage
from kvrouter.protocols.generation import GenerationRequest
from kvrouter.protocols.prompts import Chat, Inexact, Json, Text, chat_tool, chat_tool_call
from kvrouter.protocols.replies import ABORTED, StreamReader, failure, parse, token_count
from kvrouter.protocols.request import ApiRequest, openai_error
from kvrouter.protocols.text import as_text

ID_PREFIX = "resp_"
STORED_PATH = re.compile(r"/v1/responses/(?P<id>[A-Za-z0-9_-][A-Za-z0-9_.-]{0,255})(?P<cancel>/cancel)?")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")
_UNEXPLAINED = {"message": "The worker failed.", "type": "server_error"}


class _Usage(Struct):
    output_tokens: Any = None


class _Response(Struct):
    status: Any = None
    usage: _Usage | None = None
    error: Any = None


class _Event(Struct):
    type: str = ""
    delta: Raw = Raw(b"null")
    response: _Response | None = None
    error: Any = None


_RESPONSE = msgspec.json.Decoder(_Response)
_EVENT = msgspec.json.Decoder(_Event)


def _error_event(error: HttpError) -> bytes:
    """The API's own fields are on top. The openai client raises only if they are under `error` too."""
    detail = openai_error(error)
    event = {"type": "error", "code": detail["type"], "message": error.message, "param": error.param}
    return sse.frame(msgspec.json.encode({**event, "error": detail}), "error")


class ResponsesRequest(GenerationRequest):
    limit_fields = ("max_output_tokens",)
    converted = True
    obeys_rank = False  # before vLLM 0.35

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        previous = body.get("previous_response_id")
        if previous is not None:
            self.stored_response = str(previous)

    def _is_one_sequence(self) -> bool:
        """An earlier response is on one worker alone, and a built-in tool makes the worker generate again."""
        if self.body.get("previous_response_id") or self.body.get("background"):
            return False
        return super()._is_one_sequence() and not self._has_built_in_tools()

    def _has_built_in_tools(self) -> bool:
        tools = self.body.get("tools", [])
        if not isinstance(tools, list):
            return True
        return not all(isinstance(tool, dict) and tool.get("type") == "function" for tool in tools)

    @property
    def needs_tokenizer(self) -> bool:
        return True

    def prompt(self) -> Chat:
        """The chat request that vLLM makes of it."""
        body = self.body
        if self.stored_response:
            raise Inexact("its earlier turns are stored on a worker")
        if self._has_built_in_tools():
            raise Inexact("it has built-in tools")
        messages: list[Json] = []
        if instructions := body.get("instructions"):
            messages.append({"role": "system", "content": instructions})
        for item in self._items():
            _add_item(messages, item)
        return Chat(
            messages=messages,
            tools=[chat_tool(tool, "parameters") for tool in body.get("tools", ())] or None,
            reasoning_effort=body.get("reasoning", {}).get("effort"),
            chat_template_kwargs=body.get("chat_template_kwargs"),
        )

    def text(self) -> Text:
        return as_text(self.body, input_is_a_turn=True)

    def _items(self) -> Any:
        given = self.body.get("input")
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return given

    def _answer_changes(self, request_id: str) -> dict[str, object]:
        return {"request_id": ID_PREFIX + request_id}  # this route does not read the header

    def _prefill_changes(self, request_id: str) -> dict[str, object]:
        return {**self._answer_changes(request_id), **super()._prefill_changes(request_id), "store": False}

    def stream_reader(self, cached_tokens: int | None = None) -> StreamReader:
        return _Reader(hides_tokens=self.hides_reasoning)

    def read_reply(self, reply: bytes) -> list[Event]:
        return _read_ending(parse(_RESPONSE, reply) or _Response())

    @classmethod
    def error_event(cls, error: HttpError) -> bytes:
        return _error_event(error)


class StoredResponseRequest(ApiRequest):
    """It reads or cancels one. However that response ended, this request has not failed."""

    runs_model = False
    has_slo = False
    shown_path = "/v1/responses/{id}"  # where there are no tenants, the id opens the response

    def __init__(self, response_id: str) -> None:
        super().__init__(Body(b"{}"))
        self.stored_response = response_id

    @classmethod
    def read(cls, head: RequestHead, data: bytes) -> Self:
        path = STORED_PATH.fullmatch(head.path)
        assert path
        return cls(path["id"])

    def answer_body(self, request_id: str, transfer_params: object = None) -> bytes:
        return b""

    def stream_reader(self, cached_tokens: int | None = None) -> StreamReader:
        return _StoredReader()

    @classmethod
    def error_event(cls, error: HttpError) -> bytes:
        return _error_event(error)


class _Reader(StreamReader):
    def __init__(self, *, hides_tokens: bool) -> None:
        super().__init__()
        self._hides_tokens = hides_tokens

    def read(self, frame: bytes, name: str, data: bytes) -> list[Event]:
        event = parse(_EVENT, data) or _Event()
        kind = event.type or name
        if kind.endswith(".delta") and bytes(event.delta) != b'""':
            self._hides_tokens |= not kind.endswith("_text.delta")  # a parser holds parts of a call back
            return [Delta(frame)]
        if kind == "response.output_item.added":
            return [Opened(frame)]
        response = event.response or _Response()
        if kind in ("error", "response.failed") or event.error:
            return [failure(frame, event.error or response.error or _UNEXPLAINED)]
        if kind in _LAST_EVENTS:
            return [*_read_ending(response, self._hides_tokens), Finished(frame)]
        # Among them are response.created and response.in_progress, which come before the prefill.
        return [Other(frame)]


class _StoredReader(StreamReader):
    def read(self, frame: bytes, name: str, data: bytes) -> list[Event]:
        event = parse(_EVENT, data) or _Event()
        if (event.type or name) in (*_LAST_EVENTS, "error"):
            return [Finished(frame)]
        return [Delta(frame)]


def _read_ending(response: _Response, hides_tokens: bool = False) -> list[Event]:
    if response.status in ("queued", "in_progress"):
        return []  # it runs in the background
    if response.status == "failed" or response.error:
        return [failure(b"", response.error or _UNEXPLAINED)]
    output_tokens = token_count(response.usage.output_tokens) if response.usage else None
    # vLLM mostly calls an aborted answer completed. One that ends by itself has at least its stop token.
    if output_tokens == 0 or response.status == "cancelled":
        return [ABORTED]
    if output_tokens is None:
        return []
    return [Usage(b"", output_tokens, has_hidden_tokens=hides_tokens)]


def _add_item(messages: list[Json], item: Json) -> None:
    """An assistant's reasoning, text and calls are items of their own, and make one message."""
    kind = item.get("type")
    if kind == "function_call":
        call = chat_tool_call(item["call_id"], item["name"], item["arguments"])
        _assistant(messages).setdefault("tool_calls", []).append(call)
    elif kind == "function_call_output":
        messages.append({"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]})
    elif kind == "reasoning":
        texts = item.get("content") or item["summary"]
        _assistant(messages, "reasoning")["reasoning"] = texts[0]["text"] if texts else ""
    elif item["role"] == "assistant":
        content = item["content"]
        if not isinstance(content, str):
            content = content[0]["text"]
        _assistant(messages, "content")["content"] = content
    else:
        messages.append(item)


def _assistant(messages: list[Json], free_key: str = "") -> Json:
    """The last message, if it is the assistant's and lacks that key; or else a new one."""
    if not messages or messages[-1]["role"] != "assistant" or free_key in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
