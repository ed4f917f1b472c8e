"""What vLLM gives a chat template, and what it does with the text that comes back."""

from collections.abc import Mapping
from typing import Protocol

from kvrouter.protocols.media import media_kind
from kvrouter.protocols.prompts import Chat, Json
from kvrouter.vllm.rendering.messages import OnMedia, reshape_messages, reshape_tool

# The mark that transformers uses: a template that shows a message twice leaves one in the prompt.
_END_MARK = "CONTINUE_FINAL_MESSAGE_TAG"
# In chat_template_kwargs, these values leave the server's default in place.
_UNSET = (None, "auto")
# Jinja's own functions, which vLLM lets no variable hide.
_RESERVED_NAMES = ("range", "dict", "lipsum", "cycler", "joiner", "namespace")


class ChatTemplate(Protocol):
    wants_parts: bool
    knows_developer: bool

    def render(self, variables: Json) -> str: ...


def default_variables(special_tokens: Mapping[str, str], server_kwargs: Mapping[str, object]) -> Json:
    variables: Json = {"tools": None, "documents": None, **special_tokens}
    for name, value in server_kwargs.items():
        if name not in _RESERVED_NAMES:
            variables[name] = value
    return variables


def template_variables(request: Chat, defaults: Json) -> Json:
    """Weakest first: the server's defaults, the tools, chat_template_kwargs, the request's own fields."""
    variables = defaults.copy()
    if request.tools is not None:
        variables["tools"] = [reshape_tool(tool) for tool in request.tools]
    kwargs = request.chat_template_kwargs or {}
    for name, value in kwargs.items():
        if value not in _UNSET and name not in _RESERVED_NAMES:
            variables[name] = value
    variables["add_generation_prompt"] = request.add_generation_prompt
    if request.documents is not None:
        variables["documents"] = request.documents
    if request.reasoning_effort is not None:
        variables["reasoning_effort"] = request.reasoning_effort
        if "enable_thinking" not in kwargs:
            variables["enable_thinking"] = request.reasoning_effort != "none"
    return variables


def brings_own_template(request: Chat, variables: Json) -> bool:
    return bool(request.chat_template) or "chat_template" in variables


def has_tools(variables: Json) -> bool:
    return variables["tools"] is not None


def render_chat(template: ChatTemplate, request: Chat, variables: Json, on_media: OnMedia) -> str:
    """Sets `messages` among the variables."""
    messages = reshape_messages(request.messages, template.wants_parts, template.knows_developer, on_media)
    variables["messages"] = messages
    if not request.continue_final_message:
        return template.render(variables)
    _mark_end(messages[-1])
    return _cut_at_end(template.render(variables))


def media_placeholder(part: Json) -> Json:
    """All that a template sees of a media part."""
    return {"type": media_kind(part)}


def _mark_end(message: Json) -> None:
    """The space after the mark shows whether the template trims the message."""
    if isinstance(message["content"], str):
        message["content"] += f"{_END_MARK} "
    else:
        text_parts = [part for part in message["content"] if "text" in part]
        text_parts[-1]["text"] += f"{_END_MARK} "


def _cut_at_end(text: str) -> str:
    end = text.rindex(_END_MARK)
    if text.startswith(" ", end + len(_END_MARK)):
        return text[:end]
    return text[:end].rstrip()
