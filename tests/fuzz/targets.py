"""What must hold of our parsers, whatever the bytes. Each target has a few valid inputs to start from."""

import asyncio
import json
from contextlib import suppress

import msgspec

from kvrouter.api.forms import read_form
from kvrouter.api.sanitize import without_transfer_params
from kvrouter.dispatch import sse, usage
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import ErrorReply, NotResumable
from kvrouter.dispatch.relay import relay
from kvrouter.dispatch.resume import Splice, read_answer
from kvrouter.dispatch.splitting import is_plain_generation, one_token, token_limit
from kvrouter.http.errors import UpstreamError
from kvrouter.index.cache import WorkerCache
from kvrouter.index.tiers import Changes
from kvrouter.protocols.body import Body, BodyError, check_nesting
from kvrouter.vllm.kv_events import decode_batch
from tests.support.scripted import CLEARED, DONE, event, removed, stored, token

_LOOP = asyncio.new_event_loop()


class _Reply:
    status, headers = 200, ((b"content-type", b"text/event-stream"),)

    def __init__(self, data, size):
        self._chunks, self.done = [data[at : at + size] for at in range(0, len(data), size)] or [b""], False

    def take(self):
        self.done = len(self._chunks) == 1
        return self._chunks.pop(0)

    async def readable(self, sink):
        while sink and len(self._chunks) > 1 and sink(self._chunks[0]):
            del self._chunks[0]


def stream(data):
    """The first byte sets the size of the chunks in which the rest arrives."""
    size, data, client = 1 + sum(data[:1]), data[1:], Client()
    assert b"".join(sse.events(data)) == b"".join(sse.split_whole(data)) == data
    try:
        _LOOP.run_until_complete(relay(_Reply(data, size), client, lambda tokens: None, None, True))
    except (UpstreamError, ErrorReply):
        assert sse.split_whole(client.body)[1] == b""  # or the next worker's events would be garbled
    else:
        # A comment may overtake an opening event, and what follows [DONE] may be dropped.
        assert sorted(client.body) in (sorted(data), sorted(sse.split_whole(data)[0]))
        assert client.body.rstrip().endswith(b"[DONE]")
    assert not client.transcript or client.transcript.read() == client.body
    with suppress(NotResumable):
        answer = read_answer(data)
        Splice(answer.head, True, 5, 2)(usage.with_cached_tokens(data, 1))
    usage.cached_tokens(data), usage.completion_tokens(data)


def events(data):
    cache = WorkerCache()
    for each in decode_batch(0, data).events:
        cache.apply(each)
    for tier in cache.tiers:
        assert set(tier.held) >= set(tier.labels.values())
        msgspec.msgpack.decode(msgspec.msgpack.encode(list(tier.snapshot())), type=list[Changes])
    assert msgspec.msgpack.encode(cache.state) and cache.capacity >= 0


def _leaks(pairs, depth=2):
    """Every one of a repeated key's values counts."""
    return isinstance(pairs, tuple) and any(
        (name.endswith("_transfer_params") and name[:-16] in ("kv", "ec"))
        or (depth and name in ("vllm_xargs", "sampling_params", "extra_args") and _leaks(value, depth - 1))
        for name, value in pairs
    )


def body(data):
    try:
        check_nesting(data)
        clean = without_transfer_params(Body(data))
    except BodyError:
        return
    for path in ("/v1/responses", "/v1/completions"):
        is_plain_generation(path, clean, token_limit(path, clean), clean.get("stream", False))
    edited = Body(one_token(b"/v1/completions", clean, {}))
    changed = {"max_tokens", "max_completion_tokens", "stream", "stream_options", "min_tokens"}
    assert all(edited.fields[name] == value for name, value in clean.fields.items() if name not in changed)
    with suppress(ValueError):  # then vLLM refuses it too
        assert not _leaks(json.loads(clean.data, object_pairs_hook=tuple))


def form(data):
    with suppress(BodyError):
        model, clean = read_form(b"multipart/form-data; boundary=b", data, {})
        assert read_form(b"multipart/form-data; boundary=b", clean, {}) == (model, clean)


_ROLE = b'data: {"id":"a","choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'
_USAGE = event(
    {"choices": [], "usage": {"completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1}}}
)
_EVENTS = [
    stored(range(32), extra_keys=[["s"], None], group_idx=0),
    stored(range(32), medium="CPU"),
    removed(range(32), 1),
]
_PART = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
TARGETS = {
    stream: [
        b"\x07" + _ROLE + b": hi\n\n" + token() + _USAGE + DONE,
        b"\x40" + token() + event({"error": {"code": 500}}),
    ],
    events: [
        msgspec.msgpack.encode([1.0, each, 0])
        for each in (_EVENTS, [CLEARED, ["BlockStored", [1], None, [1], 1]])
    ],
    body: [
        b'{"prompt":[1,2],"n":1,"stream":true,"max_tokens":2,"min_tokens":1,"kv_transfer_params":{}}',
        b'{"sampling_params":{"extra_args":{"ec_transfer_param\\u0073":1}},"vllm_xargs":{"a":"\\"["}}',
    ],
    form: [_PART % (b"model", b"m") + _PART % (b"vllm_xargs", b'{"kv_transfer_params":1}') + b"--b--\r\n"],
}
