"""A request's messages and tools, reshaped as vLLM reshapes them before a template sees them.

Key order matters throughout, because templates dump these objects as JSON. Malformed input raises.
"""

import json
from collections.abc import Callable
from typing import Any

from kvrouter.protocols import large_json
from kvrouter.protocols.media import media_kind
from kvrouter.protocols.prompts import BILLING_HEADER, Json, Unvalidated

# Gives the part that takes a media part's place.
OnMedia = Callable[[Json], Json]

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


def knows_developer(template_text: str) -> bool:
    return '"developer"' in template_text or "'developer'" in template_text


def reshape_messages(
    messages: list[Json], wants_parts: bool, knows_developer: bool, on_media: OnMedia
) -> list[Json]:
    reshaped = []
    has_developer = False
    for message in messages:
        reshaped.append(_message(message, wants_parts, on_media))
        if message["role"] == "developer":
            has_developer = True
    if has_developer and not knows_developer:
        return _fold_developer(reshaped)
    return reshaped


def _message(message: Json, wants_parts: bool, on_media: OnMedia) -> Json:
    role = message["role"]
    content = message.get("content")
    if role == "system":
        content = _without_billing_header(content)
    if wants_parts or not isinstance(content, str):
        content = _content(role, content, wants_parts, on_media)
    result = {"role": role, "content": content}
    if role == "assistant":
        if calls := message.get("tool_calls"):
            result["tool_calls"] = [_tool_call(call) for call in calls]
        reasoning = message.get("reasoning")
        if reasoning is None:
            reasoning = message.get("reasoning_content")
        if reasoning is not None:
            result["reasoning"] = reasoning
            result["reasoning_content"] = reasoning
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
    for message in messages:
        if message["role"] == "developer":
            message["role"] = "system"
            del message["tools"]
    if all(message["role"] != "system" for message in messages[1:]):
        return messages
    texts = [_text_of(message["content"]) for message in messages if message["role"] == "system"]
    merged = {"role": "system", "content": "\n\n".join(text for text in texts if text)}
    others = [message for message in messages if message["role"] != "system"]
    return [merged, *others]


def reshape_tool(tool: Json) -> Json:
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    function |= {key: given[key] for key in ("strict", "defer_loading") if given.get(key) is not None}
    result: Json = {"type": "function", "function": function}
    if (deferred := tool.get("defer_loading")) is not None:
        result["defer_loading"] = deferred
        function.setdefault("defer_loading", deferred)
    return result


def _content(role: str, content: Any, wants_parts: bool, on_media: OnMedia) -> Any:
    if isinstance(content, str):
        content = [content]
    parts = []
    media = []
    for part in content or ():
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
        texts = [part.get("text", part.get("name")) for part in media + parts]
        return "\n".join(text for text in texts if text)
    if role == "tool" and not media and all(part["type"] == "text" for part in parts):
        return _text_of(parts)
    return parts


def _text_of(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def _without_billing_header(content: Any) -> Any:
    """Claude Code opens its system text with a line that changes on every request, and vLLM drops it."""
    if isinstance(content, str):
        if not content.startswith(BILLING_HEADER):
            return content
        _header, _, rest = content.partition("\n")
        return rest or None
    parts = []
    for part in content or ():
        if isinstance(part, str):
            part = {"type": "text", "text": part}
        if part.get("type") == "text":
            part = part | {"text": _without_billing_header(part["text"])}
        parts.append(part)
    return parts


def _decoded(text: str) -> object:
    if len(text) <= large_json.WHOLE_BYTES:
        return json.loads(text)
    data = text.encode()
    if large_json.is_too_large(data):
        raise large_json.TooLarge
    return large_json.decode(data)


def _tool_call(call: Json) -> Json:
    try:
        arguments = _decoded(call["function"]["arguments"])
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {}
    function = dict(call["function"])
    if not isinstance(call["function"], Unvalidated):
        function = _ordered(function, "arguments", "name")
    function["arguments"] = arguments
    return _ordered(call, "id", "function", "type") | {"function": function}


def _developer_tool(tool: Json) -> Json:
    function = _ordered(tool["function"], "name", "description", "parameters", "strict")
    return _ordered(tool, "function", "type") | {"function": function}


def _ordered(given: Json, *declared: str) -> Json:
    """As vLLM's validation leaves an object: the keys that its schema declares, then any others."""
    return {key: given[key] for key in declared if key in given} | given
