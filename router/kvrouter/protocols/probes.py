"""A chat of the router's own, by which its tokens are compared with a worker's."""

from typing import Any

import msgspec

from kvrouter.protocols.body import Body
from kvrouter.protocols.errors import BodyError

_TEXT = "Grüße, 世界! 12345\n\n  ok"


def sample_chat(model: str) -> bytes:
    """A body both for chat completions and for the route that tokenizes."""
    messages = [{"role": role, "content": _TEXT} for role in ("user", "assistant", "user")]
    return msgspec.json.encode({"model": model, "messages": messages})


def read_token_ids(reply: bytes) -> Any:
    """From the route that tokenizes. None if it gives none."""
    try:
        return Body(reply).get("tokens")
    except BodyError:
        return None
