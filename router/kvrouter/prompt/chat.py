"""A chat request to the text that vLLM tokenizes, with the places of its media."""

import re
from functools import partial

from msgspec import Struct

from kvrouter.prompt.files import ModelFiles, TokenizerSource
from kvrouter.protocols.media import digest, media_tokens
from kvrouter.protocols.prompts import Chat, Inexact, Json
from kvrouter.vllm.rendering import chat as rules
from kvrouter.vllm.rendering.messages_rules import EFFORTS, MessagesRules, effort_without_thinking, greeting
from kvrouter.vllm.rendering.templates import pick_templates

# Some templates scan all messages for each message.
MAX_MESSAGES = 4096
MAX_MEDIA = 1024
_SAMPLE_ROLES = ("user", "assistant", "user", "assistant", "user")

# Marks are plain words so that they come through a template's filters unchanged.
_MEDIA_MARK = "KVROUTERMEDIA"
_MARKED_DIGEST = re.compile(_MEDIA_MARK + "([0-9a-f]{16})")


class RenderedWithMedia(Struct):
    # Text, then for each media part its digest and the text after it.
    pieces: list[str]
    # The text as the template itself writes media, which may be in other places than the marks.
    with_placeholders: str | None
    media_tokens: dict[str, int]  # by digest


class ChatFormat:
    def __init__(self, files: ModelFiles, source: TokenizerSource) -> None:
        """Raises Inexact if the model's chat prompts do not come from a template that can be had."""
        # Imported late, since a router that gets no text needs no Jinja.
        from kvrouter.prompt.template import Template, takes_inline_system

        without_tools, with_tools = pick_templates(files.templates(), source.chat_template)
        self._without_tools = Template(without_tools)
        self._with_tools = self._without_tools
        if with_tools != without_tools:
            self._with_tools = Template(with_tools)
        self._defaults = rules.default_variables(files.special_tokens(), source.chat_template_kwargs)
        self.messages_rules = MessagesRules()  # the greetings below are chats, which it leaves alone
        greetings = {effort: self._try_render(greeting(effort)) for effort in EFFORTS}
        merges_system = not (takes_inline_system(without_tools) and takes_inline_system(with_tools))
        self.messages_rules = MessagesRules(merges_system, effort_without_thinking(greetings))

    def render(self, request: Chat) -> str | RenderedWithMedia:
        if len(request.messages) > MAX_MESSAGES:
            raise Inexact(f"it has over {MAX_MESSAGES} messages")
        self.messages_rules.apply(request)
        variables = rules.template_variables(request, self._defaults)
        if rules.brings_own_template(request, variables):
            # No sandbox bounds a template's time or memory, so a client's is never run.
            raise Inexact("it brings its own chat template")
        template = self._without_tools
        if rules.has_tools(variables):
            template = self._with_tools
        media: list[tuple[str, int]] = []
        text = rules.render_chat(template, request, variables, partial(_mark_media, media))
        if not media:
            return text
        if len(media) > MAX_MEDIA:
            raise Inexact(f"it has over {MAX_MEDIA} media parts")
        with_placeholders = None
        if template.wants_parts:
            with_placeholders = rules.render_chat(template, request, variables, rules.media_placeholder)
        return RenderedWithMedia(_MARKED_DIGEST.split(text), with_placeholders, dict(media))

    def sample(self) -> str:
        """A short conversation; empty if the template refuses it."""
        request = Chat(messages=[{"role": role, "content": "."} for role in _SAMPLE_ROLES])
        return self._try_render(request) or ""

    def _try_render(self, request: Chat) -> str | None:
        try:
            text = self.render(request)
        except Exception:
            return None
        assert isinstance(text, str)
        return text


def _mark_media(media: list[tuple[str, int]], part: Json) -> Json:
    """Adds the part's digest and its tokens to `media`."""
    name = digest(part)
    media.append((name, media_tokens(part)))
    return {"type": "text", "text": _MEDIA_MARK + name}
