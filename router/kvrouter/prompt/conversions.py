"""Anthropic's Messages and OpenAI's Responses, as the chat requests that vLLM makes of them.

Malformed input raises.
"""

import json
from collections.abc import Iterator
from typing import Any

from kvrouter.prompt.request import Chat, Inexact
from kvrouter.protocols.body import Body
from kvrouter.vllm.messages import BILLING_HEADER, Json


def from_messages(body: Body) -> Chat:
    messages = (
        [{"role": "system", "content": text}] if (text := _system_text(body.get("system", ""), True)) else []
    )
    for message in body.get("messages"):
        role, content = message["role"], message["content"]
        if role == "system":
            messages += [{"role": role, "content": text}] if (text := _system_text(content, False)) else []
        else:
            messages += (
                [{"role": role, "content": content}]
                if isinstance(content, str)
                else _from_blocks(role, content)
            )
    tools = [_tool(tool, "input_schema") for tool in body.get("tools", ())]
    disabled = body.get("thinking", {}).get("type") == "disabled"
    effort = "none" if disabled else body.get("output_config", {}).get("effort")
    return _chat(body, messages, tools, effort)


def from_responses(body: Body) -> Chat:
    if body.get("previous_response_id"):
        raise Inexact("its earlier turns are stored on a worker")
    messages: list[Json] = [{"role": "system", "content": text}] if (text := body.get("instructions")) else []
    given = body.get("input")
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        _add_item(messages, item)
    if any(tool["type"] != "function" for tool in body.get("tools", ())):
        raise Inexact("it has built-in tools")
    tools = [_tool(tool, "parameters") for tool in body.get("tools", ())]
    return _chat(body, messages, tools, body.get("reasoning", {}).get("effort"))


def _chat(body: Body, messages: list[Json], tools: list[Json], effort: Any) -> Chat:
    kwargs = body.get("chat_template_kwargs")
    return Chat(messages=messages, tools=tools or None, reasoning_effort=effort, chat_template_kwargs=kwargs)


def _tool(tool: Json, schema: str) -> Json:
    kept = {key: tool.get(key) for key in ("name", "description", "strict", "defer_loading")}
    return {"function": kept | {"parameters": tool.get(schema)}}


def _call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _system_text(content: str | list[Json], leading: bool) -> str:
    if isinstance(content, str):
        return content if leading or not content.startswith(BILLING_HEADER) else ""
    texts = (block.get("text") or "" for block in content if block["type"] == "text")
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _image(block: Json) -> Json:
    source = block["source"]
    inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    return {"type": "image_url", "image_url": {"url": source.get("url", inline)}}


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
                call = _call(block["id"], block["name"], json.dumps(block.get("input") or {}))
                message.setdefault("tool_calls", []).append(call)
            case "tool_result":
                yield from _tool_result(block)
    if parts:
        message["content"] = parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts
    if parts or role != "user":
        yield message


def _tool_result(block: Json) -> Iterator[Json]:
    content = block.get("content") or ""
    items = [{"type": "text", "text": content}] if isinstance(content, str) else content
    text = "\n".join(item["text"] for item in items if item["type"] == "text")
    yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": text}
    if images := [_image(item) for item in items if item["type"] == "image"]:
        yield {"role": "user", "content": images}


def _add_item(messages: list[Json], item: Json) -> None:
    """An assistant's reasoning, text and calls are items of their own, and make one message."""

    def assistant(free: str = "") -> Json:
        if not (messages and messages[-1]["role"] == "assistant" and free not in messages[-1]):
            messages.append({"role": "assistant"})
        return messages[-1]

    kind = item.get("type")
    if kind == "function_call":
        assistant().setdefault("tool_calls", []).append(
            _call(item["call_id"], item["name"], item["arguments"])
        )
    elif kind == "function_call_output":
        messages.append({"role": "tool", "content": item["output"], "tool_call_id": item["call_id"]})
    elif kind == "reasoning":
        texts = item.get("content") or item["summary"]
        assistant("reasoning")["reasoning"] = texts[0]["text"] if texts else ""
    elif item["role"] == "assistant":
        content = item["content"]
        assistant("content")["content"] = content if isinstance(content, str) else content[0]["text"]
    else:
        messages.append(item)
