"""Reads and corrects the usage figures in a reply, leaving all other bytes as they are.

Generated text cannot match these patterns: inside a JSON string, every quote is escaped.
"""

import re

_CACHED = re.compile(rb'("prompt_tokens_details"\s*:\s*\{(?:[^{}]|\{[^{}]*\})*?"cached_tokens"\s*:\s*)(\d+)')
_ANTHROPIC_MESSAGE = re.compile(rb'\{"id":"[^"]*","type":"message"')
_GENERATED = re.compile(rb'"(?:completion|output)_tokens"\s*:\s*(\d{1,9})')


def was_aborted(reply: bytes) -> bool:
    """In Anthropic's form, such an answer has no stop reason."""
    if _ANTHROPIC_MESSAGE.match(reply):
        return b'"stop_reason":' not in reply
    return b'"finish_reason":"abort"' in reply


def cached_tokens(reply: bytes) -> int:
    """Some vLLM versions leave the figure out when it is 0."""
    match = _CACHED.search(reply)
    return int(match[2]) if match else 0


def completion_tokens(reply: bytes) -> int:
    at = reply.rfind(b'"completion_tokens"')
    match = _GENERATED.match(reply, at if at >= 0 else max(reply.rfind(b'"output_tokens"'), 0))
    return int(match[1]) if match else 0


def with_cached_tokens(data: bytes, tokens: int) -> bytes:
    return _CACHED.sub(rb"\g<1>%d" % tokens, data) if b'"cached_tokens"' in data else data
