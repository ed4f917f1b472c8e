"""A chat request to the text that vLLM tokenizes."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct

from kvrouter.prompt.files import ModelFiles, TokenizerSource
from kvrouter.protocols.media import digest, media_kind
from kvrouter.protocols.prompts import Chat, Inexact, Json
from kvrouter.vllm.messages import reshape_messages, reshape_tool

if TYPE_CHECKING:
    from kvrouter.prompt.template import Template

# Some templates scan all messages for each message, and a render cannot be interrupted.
MAX_MESSAGES = 4096
MAX_MEDIA = 1024
_SAMPLE_ROLES = ("user", "assistant", "user", "assistant", "user")

# Marks are plain words so that they come through a template's filters unchanged.
_MEDIA_MARK = "KVROUTERMEDIA"
_split_at_media = re.compile(_MEDIA_MARK + "([0-9a-f]{16})").split
# The mark that transformers uses: a template that shows a message twice leaves one in the prompt.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"


class Rendered(Struct):
    # Text, then for each media part its digest and the text after it.
    pieces: list[str]
    # With media, the text as the template itself writes them, which may be in other places than the marks.
    with_placeholders: str | None = None


class ChatFormat:
    def __init__(self, files: ModelFiles, source: TokenizerSource) -> None:
        """Raises Inexact if the model's chat prompts do not come from a template that can be had."""
        from jinja2 import TemplateSyntaxError

        from kvrouter.prompt.template import Template

        if files.own_chat_format() or (files.mistral_format() and not source.chat_template):
            raise Inexact("vLLM builds this model's chat prompts without a template")
        plain, for_tools = (source.chat_template,) * 2 if source.chat_template else files.templates()
        if not plain:
            raise Inexact("the model has no chat template; give the workers' with --chat-template")
        try:
            self._plain = Template(plain)
            self._for_tools = Template(for_tools) if for_tools and for_tools != plain else self._plain
        except TemplateSyntaxError as error:
            raise Inexact(f"line {error.lineno} of the chat template: {error.message}") from None
        self._defaults: Json = {"tools": None, "documents": None, **files.special_tokens()}
        self._defaults |= source.chat_template_kwargs

    def render(self, request: Chat) -> Rendered:
        if len(request.messages) > MAX_MESSAGES:
            raise Inexact(f"it has over {MAX_MESSAGES} messages")
        variables = self._variables(request)
        if request.chat_template or "chat_template" in variables:
            # No sandbox bounds a template's time or memory, so a client's is never run.
            raise Inexact("it brings its own chat template")
        template = self._plain if variables["tools"] is None else self._for_tools
        digests: list[str] = []
        marked = _text(template, request, variables, partial(_mark, digests))
        if not digests:
            return Rendered([marked])
        if len(digests) > MAX_MEDIA:
            raise Inexact(f"it has over {MAX_MEDIA} media parts")
        with_placeholders = (
            _text(template, request, variables, _placeholder) if template.wants_parts else None
        )
        return Rendered(_split_at_media(marked), with_placeholders)

    def sample(self) -> str:
        """A short conversation; empty if the template refuses it."""
        try:
            return self.render(
                Chat(messages=[{"role": role, "content": "."} for role in _SAMPLE_ROLES])
            ).pieces[0]
        except Exception:
            return ""

    def _variables(self, request: Chat) -> Json:
        """Weakest first: the server's defaults, the tools, chat_template_kwargs, the request's own fields."""
        variables: Json = self._defaults.copy()
        if request.tools is not None:
            variables["tools"] = [reshape_tool(tool) for tool in request.tools]
        given = request.chat_template_kwargs or {}
        if given:
            variables |= {name: value for name, value in given.items() if value not in (None, "auto")}
        variables["add_generation_prompt"] = request.add_generation_prompt
        if request.documents is not None:
            variables["documents"] = request.documents
        if request.reasoning_effort is not None:
            variables["reasoning_effort"] = request.reasoning_effort
            if "enable_thinking" not in given:
                variables["enable_thinking"] = request.reasoning_effort != "none"
        return variables


def _text(template: "Template", request: Chat, variables: Json, on_media: Callable[[Json], Json]) -> str:
    messages = reshape_messages(request.messages, template.wants_parts, template.knows_developer, on_media)
    variables["messages"] = messages
    if request.continue_final_message:
        _mark_end(messages[-1])
        return _cut_at_end(template.render(variables))
    return template.render(variables)


def _mark(digests: list[str], part: Json) -> Json:
    digests.append(digest(part))
    return {"type": "text", "text": _MEDIA_MARK + digests[-1]}


def _placeholder(part: Json) -> Json:
    return {"type": media_kind(part)}


def _mark_end(message: Json) -> None:
    """The space after the mark shows whether the template trims the message."""
    if isinstance(message["content"], str):
        message["content"] += f"{_END_MARK} "
    else:
        [part for part in message["content"] if "text" in part][-1]["text"] += f"{_END_MARK} "


def _cut_at_end(text: str) -> str:
    end = text.rindex(_END_MARK)
    return text[:end] if text.startswith(" ", end + len(_END_MARK)) else text[:end].rstrip()
