"""Requests of the router's own, by which its tokens are compared with a worker's."""

import msgspec

from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.messages import MESSAGES
from kvrouter.protocols.prompts import Json, chat_tool_call
from kvrouter.protocols.responses import RESPONSES

API_NAMES = {CHAT: "chat", COMPLETIONS: "completions", MESSAGES: "Messages", RESPONSES: "Responses"}

_TEXT = "Grüße, 世界! 12345\n\n  ok"
_QUESTION = {"role": "user", "content": _TEXT}
_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_TOOL = {"name": "read", "description": "Reads a file."}
_CALL_ID = "call00001"  # Mistral's models want nine letters and digits
_ARGUMENTS = '{"path": "a"}'
_WITH_TOOLS: dict[str, Json] = {
    CHAT: {
        "max_tokens": 1,
        "tools": [{"type": "function", "function": {**_TOOL, "parameters": _SCHEMA}}],
        "messages": [
            _QUESTION,
            {"role": "assistant", "tool_calls": [chat_tool_call(_CALL_ID, "read", _ARGUMENTS)]},
            {"role": "tool", "tool_call_id": _CALL_ID, "content": _TEXT},
        ],
    },
    COMPLETIONS: {"max_tokens": 1, "prompt": _TEXT},
    MESSAGES: {
        "max_tokens": 1,
        "tools": [{**_TOOL, "input_schema": _SCHEMA}],
        "messages": [
            _QUESTION,
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": _CALL_ID, "name": "read", "input": {"path": "a"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": _CALL_ID, "content": _TEXT}]},
        ],
    },
    RESPONSES: {
        "max_output_tokens": 1,
        "store": False,
        "tools": [{"type": "function", **_TOOL, "parameters": _SCHEMA, "strict": False}],
        "input": [
            _QUESTION,
            {"type": "function_call", "call_id": _CALL_ID, "name": "read", "arguments": _ARGUMENTS},
            {"type": "function_call_output", "call_id": _CALL_ID, "output": _TEXT},
        ],
    },
}


def sample_chat(model: str, **more: object) -> bytes:
    """A body both for chat completions and for the route that tokenizes."""
    messages = [{"role": role, "content": _TEXT} for role in ("user", "assistant", "user")]
    return msgspec.json.encode({"model": model, "messages": messages, **more})


def sample_with_tools(model: str, path: str) -> bytes:
    """For one token. In an API that has tools, one of them has been called."""
    return msgspec.json.encode({"model": model, **_WITH_TOOLS[path]})
