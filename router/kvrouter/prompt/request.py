"""The fields that decide a request's tokens, with vLLM's defaults. Like vLLM, they take "true" for true."""

from codecs import BOM_UTF8
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from kvrouter.protocols.body import Body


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
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: Any = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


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


_completion = Decoder(Completion, strict=False).decode
_chat = Decoder(Chat, strict=False).decode
_generate = Decoder(Generate, strict=False).decode


def parse_completion(body: Body) -> Completion:
    return _completion(body.data.removeprefix(BOM_UTF8))


def parse_chat(body: Body) -> Chat:
    return _chat(body.data.removeprefix(BOM_UTF8))


def parse_generate(body: Body) -> Generate:
    return _generate(body.data.removeprefix(BOM_UTF8))
