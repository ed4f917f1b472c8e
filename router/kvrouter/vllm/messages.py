"""A request's messages and tools, reshaped as vLLM reshapes them before a template sees them.

Key order matters throughout, because templates dump these objects as JSON. Malformed input raises.
"""

import json
from collections.abc import Callable
from typing import Any

from kvrouter.protocols.media import media_kind
from kvrouter.protocols.prompts import BILLING_HEADER, Json

_TURNS = ("user", "assistant")

# Text part types, and the key that holds each one's text.
_TEXT_KEYS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "refusal": "refusal",
    "thinking": "thinking",
}
# vLLM passes a text part's other keys on to the template, but for these.
_KNOWN_KEYS = {"type", "text", "refusal", "thinking", "closed", "name", "data", "prompt_cache_breakpoint"}


def reshape_messages(
    messages: list[Json], wants_parts: bool, knows_developer: bool, on_media: Callable[[Json], Json]
) -> list[Json]:
    """`on_media` gives the part that takes a media part's place."""
    reshaped, folding = [], False
    for message in messages:
        role, content = message["role"], message.get("content")
        # Most of a long chat is such turns.
        if len(message) == 2 and type(content) is str and role in _TURNS and not wants_parts:
            reshaped.append({"role": role, "content": content})
        else:
            reshaped.append(_message(message, wants_parts, on_media))
            folding |= role == "developer"
    return _fold_developer(reshaped) if folding and not knows_developer else reshaped


def _message(message: Json, wants_parts: bool, on_media: Callable[[Json], Json]) -> Json:
    role, content = message["role"], message.get("content")
    if role == "system":
        content = _without_billing_header(content)
    if wants_parts or not isinstance(content, str):
        content = _content(role, content, wants_parts, on_media)
    result = {"role": role, "content": content}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [_tool_call(call) for call in calls]
        reasoning = message.get("reasoning")
        if reasoning is not None or (reasoning := message.get("reasoning_content")) is not None:
            result["reasoning"] = result["reasoning_content"] = reasoning
    elif role == "tool" and "tool_call_id" in message:
        result["tool_call_id"] = message["tool_call_id"]
    if "name" in message or "task" in message:
        result |= {key: message[key] for key in ("name", "task") if isinstance(message.get(key), str)}
    if role == "developer":
        tools = message.get("tools")
        result["tools"] = tools and [_developer_tool(tool) for tool in tools]
    return result


def _fold_developer(messages: list[Json]) -> list[Json]:
    """For templates with no developer role: it becomes system, and system messages merge at the front."""
    messages = [
        {key: value for key, value in message.items() if key != "tools"} | {"role": "system"}
        if message["role"] == "developer"
        else message
        for message in messages
    ]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    contents = [message["content"] for message in messages if message["role"] == "system"]
    texts = [content if isinstance(content, str) else _joined(content) for content in contents]
    merged = {"role": "system", "content": "\n\n".join(filter(None, texts))}
    return [merged, *(message for message in messages if message["role"] != "system")]


def reshape_tool(tool: Json) -> Json:
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    function |= {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    result: Json = {"type": "function", "function": function}
    if (deferred := tool.get("defer_loading")) is not None:
        result["defer_loading"] = deferred
        function.setdefault("defer_loading", deferred)
    return result


def _content(role: str, content: Any, wants_parts: bool, on_media: Callable[[Json], Json]) -> Any:
    parts, media = [], []
    for part in [content] if isinstance(content, str) else content or ():
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        elif media_kind(part):
            media.append(on_media(part))
            if wants_parts:
                parts.append(media[-1])
        elif part["type"] == "tool_reference":
            parts.append({"type": "tool_reference", "name": part["name"]})
        elif (text := part.get(_TEXT_KEYS[part["type"]])) is not None:
            extra = {key: value for key, value in part.items() if key not in _KNOWN_KEYS}
            parts.append({"type": "text", "text": text, **extra})
    if not wants_parts:  # in a string, a message's media come before its text
        return "\n".join(filter(None, (part.get("text", part.get("name")) for part in media + parts)))
    if role == "tool" and not media and all(part["type"] == "text" for part in parts):
        return _joined(parts)
    return parts


def _joined(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)


def _without_billing_header(content: Any) -> Any:
    """Claude Code opens its system text with a line that changes on every request, and vLLM drops it."""
    if isinstance(content, str):
        return (content.partition("\n")[2] or None) if content.startswith(BILLING_HEADER) else content
    parts = ({"type": "text", "text": part} if isinstance(part, str) else part for part in content or ())
    return [
        part | {"text": _without_billing_header(part["text"])} if part.get("type") == "text" else part
        for part in parts
    ]


def _tool_call(call: Json) -> Json:
    try:
        arguments = json.loads(call["function"]["arguments"])
    except ValueError:
        arguments = None
    function = _ordered(call["function"], "arguments", "name")
    function["arguments"] = arguments if isinstance(arguments, dict) else {}
    return _ordered(call, "id", "function", "type") | {"function": function}


def _developer_tool(tool: Json) -> Json:
    function = _ordered(tool["function"], "name", "description", "parameters", "strict")
    return _ordered(tool, "function", "type") | {"function": function}


def _ordered(given: Json, *declared: str) -> Json:
    """As vLLM's validation leaves an object: the keys that its schema declares, then any others."""
    return {key: given[key] for key in declared if key in given} | given
