"""Answers as vLLM 0.32 writes them: compact JSON, with its fields in its order.

They are filled in from templates, since the workers share a process with the benchmark's client.
"""

import re
import secrets
from collections.abc import Iterator

import msgspec

_CHAT = (
    b'{"id":"chatcmpl-%b","object":"chat.completion","created":1790000000,"model":"m","choices":[{"index":0,'
    b'"message":{"role":"assistant","content":"Hi","refusal":null,"annotations":null,"audio":null,'
    b'"function_call":null,"reasoning":null},"logprobs":null,"finish_reason":"stop","stop_reason":null,'
    b'"token_ids":null,"routed_experts":null}],"service_tier":null,"system_fingerprint":"vllm-0.32.0",'
    b'"usage":%b,"prompt_logprobs":null,"prompt_token_ids":null,"prompt_text":null,'
    b'"kv_transfer_params":%b,"ec_transfer_params":null,"metrics":null}'
)
_COMPLETION = (
    b'{"id":"cmpl-%b","object":"text_completion","created":1790000000,"model":"m","choices":[{"index":0,'
    b'"text":"Hi","logprobs":null,"finish_reason":"stop","stop_reason":null,"token_ids":null,'
    b'"prompt_logprobs":null,"prompt_token_ids":null,"routed_experts":null}],"service_tier":null,'
    b'"system_fingerprint":"vllm-0.32.0","usage":%b,'
    b'"kv_transfer_params":%b,"ec_transfer_params":null,"metrics":null}'
)
_COUNTS = b'"prompt_tokens":%d,"total_tokens":%d,"completion_tokens":%d'
_WHOLE_USAGE = b'{%b,"prompt_tokens_details":null,"completion_tokens_details":null}'
_KV_HANDLE = b'{"do_remote_prefill":true,"remote_block_ids":[[1,2,3]],"remote_engine_id":"e","remote_port":1}'

# An event of a chat's stream is the opening, and then one of the rest.
_OPENING = b'data: {"id":"chatcmpl-%b","object":"chat.completion.chunk","created":1790000000,"model":"m",'
_ROLE = (
    b'"choices":[{"index":0,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}],'
    b'"prompt_token_ids":null,"prompt_text":null}\n\n'
)
_TOKEN = (
    b'"choices":[{"index":0,"delta":{"content":%b},"logprobs":null,"finish_reason":null,'
    b'"token_ids":null}]}\n\n'
)
_LAST_TOKEN = (
    b'"choices":[{"index":0,"delta":{"content":"."},"logprobs":null,"finish_reason":"length",'
    b'"stop_reason":null,"token_ids":null}]%b}\n\n'
)
_USAGE = b'"choices":[],"usage":{%b}%b}\n\n'
# On a stream's last JSON event, whichever that is.
_FINGERPRINT = b',"system_fingerprint":"vllm-0.32.0"'
_DONE = b"data: [DONE]\n\n"

# As in real text, a few of its tokens need an escape or are not ASCII.
_TEXT = (
    'The capital of France is Paris, which lies on the Seine. It has been called the "City of Light" since '
    "the 18th century, and its cafés and museums are known everywhere.\n"
)
_TOKENS = [_TOKEN % msgspec.json.encode(text) for text in re.findall(r" ?\w+| ?\W", _TEXT)]


def whole(*, chat: bool, prompt_tokens: int, for_a_decoder: bool) -> bytes:
    """An answer of one token that is not streamed."""
    template = _CHAT if chat else _COMPLETION
    handle = _KV_HANDLE if for_a_decoder else b"null"
    return template % (_new_id(), _WHOLE_USAGE % _counts(prompt_tokens, 1), handle)


def chat_steps(*, prompt_tokens: int, tokens: int, include_usage: bool) -> Iterator[list[bytes]]:
    """A streamed chat: the events of each engine step."""
    opening = _OPENING % _new_id()
    events = [opening + _ROLE]
    for number in range(tokens - 1):
        events.append(opening + _TOKENS[number % len(_TOKENS)])
        yield events
        events = []
    if include_usage:
        events.append(opening + _LAST_TOKEN % b"")
        events.append(opening + _USAGE % (_counts(prompt_tokens, tokens), _FINGERPRINT))
    else:
        events.append(opening + _LAST_TOKEN % _FINGERPRINT)
    yield [*events, _DONE]


def is_last(events: list[bytes]) -> bool:
    return events[-1] == _DONE


def _new_id() -> bytes:
    return secrets.token_hex(8).encode()


def _counts(prompt_tokens: int, tokens: int) -> bytes:
    return _COUNTS % (prompt_tokens, prompt_tokens + tokens, tokens)
