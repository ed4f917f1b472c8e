"""The two rules by which vLLM fits a Messages request to a model. It finds both by trying the model."""

from collections.abc import Mapping

from msgspec import Struct

from kvrouter.protocols.prompts import Chat, Json, MessagesChat

EFFORTS = ("none", "low", "medium", "high", "xhigh", "max")
# A template that cannot render this needs its system text at the front.
INLINE_SYSTEM = [{"role": role, "content": "t"} for role in ("system", "user", "system", "user")]


class MessagesRules(Struct, frozen=True):
    merges_system: bool = True
    effort_without_thinking: str = "none"

    def apply(self, chat: Chat) -> None:
        if not isinstance(chat, MessagesChat):
            return
        if chat.disables_thinking:
            chat.reasoning_effort = self.effort_without_thinking
        if self.merges_system:
            chat.messages = _with_system_first(chat.messages)


def greeting(effort: str | None) -> Chat:
    return Chat(messages=[{"role": "user", "content": "Hi"}], reasoning_effort=effort)


def effort_without_thinking(greetings: Mapping[str, object]) -> str:
    """By the greeting's prompt at each of EFFORTS, which is None where the model refuses it."""
    unthinking = greetings["none"]
    is_ignored = any(greetings[effort] == unthinking for effort in EFFORTS[1:])
    return "low" if unthinking is None or is_ignored else "none"


def _with_system_first(messages: list[Json]) -> list[Json]:
    text = "".join(message["content"] for message in messages if message["role"] == "system")
    others = [message for message in messages if message["role"] != "system"]
    if not text:
        return others
    return [{"role": "system", "content": text}, *others]
