"""Prompts matched as text, four bytes to a stand-in token, where the engine's own tokens cannot be had.

A conversation's next turn extends the bytes of its last one: tools and system text come first, then the
messages, and nothing closes the list. Any JSON is accepted, and the work is bounded whatever its size.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from kvrouter.blocks import TOKEN_BYTES, Prompt, pack
from kvrouter.protocols.body import Body
from kvrouter.protocols.media import digest, media_kind, stand_in
from kvrouter.vllm.messages import BILLING_HEADER

# About a million tokens. More text than this is neither tokenized nor matched.
MAX_TEXT = 4 << 20
# Decoding JSON holds the GIL, even in a thread. These keep one decode to tens of milliseconds.
MAX_BODY_BYTES = 32 << 20
MAX_CONTAINERS = 200_000
MAX_COMMAS = 1_100_000
# Values read from one body.
MAX_VALUES = 30_000

# The prompt fields of all routes, in the order that models read them.
_FIELDS = (
    *("tools", "system", "instructions", "query", "queries", "text_1", "data_1", "state", "documents"),
    *("text_2", "data_2", "items", "prompt_embeds", "prompt", "token_ids", "input", "inputs", "texts"),
    "messages",
)
# A list in one of these is a batch of prompts, unless it holds token ids or one conversation.
_BATCHES = ("prompt", "input", "texts", "messages")
# A role is read first. The others come and go as clients respell a message from turn to turn.
_SKIPPED_KEYS = ("role", "type", "cache_control")


def too_large(body: Body) -> bool:
    data = body.data
    return len(data) > MAX_CONTAINERS and (
        len(data) > MAX_BODY_BYTES
        or data.count(b",") > MAX_COMMAS
        or data.count(b"{") + data.count(b"[") > MAX_CONTAINERS
    )


def as_text(path: str, body: Body) -> Prompt:
    names = [name for name in _FIELDS if name in body.fields]
    if too_large(body):
        return _prompt(b"".join(_raw_head(body.fields[name]) for name in names))
    values = []
    others: Any = []
    for name in names:
        value = body.get(name)
        if name == "tools" and value:  # a schema's keys are prompt text too
            value = bytes(memoryview(body.fields[name])[:MAX_TEXT])
        elif name == "prompt_embeds" and value:
            value = {"type": name, "data": value}
        elif path == "/v1/responses" and name == "input" and isinstance(value, str):
            value = [{"role": "user", "content": value}]  # as the next turn will spell it
        elif name in _BATCHES and isinstance(value, list) and value and isinstance(value[0], str | list):
            value, others = value[0], value[1:]
        values.append(value)
    return _prompt(_flatten(values), len(_flatten(others)) // TOKEN_BYTES)


def _prompt(text: bytes, batched_tokens: int = 0) -> Prompt:
    size = min(len(text), MAX_TEXT)
    return Prompt(text[: size - size % TOKEN_BYTES], batched_tokens=batched_tokens)


def _raw_head(raw: msgspec.Raw) -> bytes:
    """The start of a field that is too large to decode, as far as its first inline media."""
    text, _, media = bytes(memoryview(raw)[:MAX_TEXT]).partition(b";base64,")
    return text + stand_in(digest(media)) if media else text


def _flatten(root: Any) -> bytes:
    """The text of all values in document order, a line each."""
    lines, size, stack = [], 0, [root]
    with suppress(RecursionError):  # from digest()
        for _ in range(MAX_VALUES):
            if not stack or size > MAX_TEXT:
                break
            line, children = _open(stack.pop())
            stack += reversed(children)
            if line:
                lines.append(line)
                size += len(line)
    return b"\n".join(lines)


def _open(value: Any) -> tuple[bytes, Sequence[Any]]:
    """A value's own text, and the values inside it that are still to be read."""
    if isinstance(value, str):
        if value.startswith("data:") and ";base64," in value[:100]:
            return stand_in(digest(value)), ()
        text = value.partition("\n")[2] if value.startswith(BILLING_HEADER) else value
        return text[:MAX_TEXT].encode(), ()
    if isinstance(value, dict):
        if media_kind(value):
            return stand_in(digest(value)), ()
        return b"", [value.get("role"), *(item for key, item in value.items() if key not in _SKIPPED_KEYS)]
    if isinstance(value, list):
        try:
            return pack(value), ()
        except (TypeError, OverflowError):
            return b"", value
    return value if isinstance(value, bytes) else b"" if value is None else str(value).encode(), ()
