"""What decides a request's tokens, whatever its API. The defaults are vLLM's."""

from typing import Any, Literal

from msgspec import Struct

Json = dict[str, Any]

# Claude Code opens its system text with this line, which changes on every request. vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"


class Unvalidated(Json):
    """An object that vLLM makes itself. Its keys keep their order, which validation would change."""


class Inexact(Exception):
    """This request's tokens cannot be known. The message is a fixed phrase, safe to log."""


class Truncatable(Struct, kw_only=True):
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None


class Completion(Truncatable, kw_only=True):
    prompt: str | list[Any] | None = None
    prompt_embeds: Any = None
    add_special_tokens: bool = True


class Chat(Truncatable, kw_only=True):
    messages: list[Json]
    tools: list[Json] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: Any = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class MessagesChat(Chat, kw_only=True):
    """Made of a Messages request. It is yet to be fitted to its model."""

    disables_thinking: bool = False


class Placeholder(Struct):
    offset: int
    length: int


class Features(Struct):
    """Media that a /render route has already given their places among the token ids."""

    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Placeholder]]


class Generate(Struct):
    token_ids: list[int]
    features: Features | None = None
    content_parts: list[Any] | None = None


PromptSource = Chat | Completion | Generate


class Text(Struct):
    """A prompt's bytes, where its tokens cannot be had."""

    first: bytes
    batched_bytes: int = 0  # of a batch's other prompts


def chat_tool(tool: Json, schema_key: str) -> Json:
    """Another API's tool, as chat has it."""
    kept = {key: tool.get(key) for key in ("name", "description", "strict", "defer_loading")}
    return {"type": "function", "function": kept | {"parameters": tool.get(schema_key)}}


def chat_tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
