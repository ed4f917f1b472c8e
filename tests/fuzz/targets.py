"""What must hold of our parsers, whatever the bytes. Each target has a few valid inputs to start from."""

import json
import re
from contextlib import contextmanager, suppress
from unittest.mock import patch

import msgspec

from kvrouter import pieces
from kvrouter.http import sse
from kvrouter.http.headers import RequestHead
from kvrouter.index.cache import WorkerCache
from kvrouter.index.tiers import Changes
from kvrouter.protocols import large_json
from kvrouter.protocols.audio import AudioRequest
from kvrouter.protocols.body import UNREADABLE, Body
from kvrouter.protocols.errors import BodyError
from kvrouter.protocols.events import Failed
from kvrouter.protocols.large_reply import LargeReplyReader
from kvrouter.protocols.resuming.apis import RESUMABLE
from kvrouter.protocols.resuming.broken import Rest
from kvrouter.protocols.resuming.seam import Diverged, NotResumable
from kvrouter.protocols.routes import ROUTES
from kvrouter.vllm.kv_events import decode_batch
from tests.support.scripted import CLEARED, DONE, event, removed, stored, token

_STREAMED = ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/cohere/v2/chat")
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"(?:\s*:)?')


def _read(reader, data, size):
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    return [event for chunk in chunks for event in reader.feed(chunk)] + reader.end()


def stream(data):
    """The first byte sets the size of the chunks in which the rest arrives."""
    size, data = 1 + sum(data[:1]), data[1:]
    framer = sse.Framer()
    frames = b"".join(framer.feed(data))
    assert frames + framer.partial == data
    for path in _STREAMED:
        request = ROUTES[path](Body(b"{}"))
        read = _read(request.stream_reader(), data, size)
        assert read == _read(request.stream_reader(), data, len(data) + 1)
        if not any(isinstance(event, Failed) for event in read):
            # Half an event would garble the next worker's.
            assert b"".join(event.data for event in read) in (frames, data)
        request.read_reply(data)
        assert LargeReplyReader(request, None, is_json=True).feed(data, last=True) == data
    for api, broken_answer in RESUMABLE.items():
        with suppress(NotResumable, Diverged):
            broken = broken_answer(api(Body(b'{"stream":true}')), data)
            _read(broken.continuation(Rest([1], [2], 0, 5, "")).stream_reader(1), data, size)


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
        ROUTES["/v1/responses"].read(RequestHead(""), data)
        request = ROUTES["/v1/completions"].read(RequestHead(""), data)
    except BodyError:
        return
    clean = request.body
    changed = {"max_tokens", "stream", "stream_options", "min_tokens"}
    for edited in (Body(request.prefill_body("id", {})), Body(request.answer_body("id"))):
        assert all(edited.fields[name] == clean.fields[name] for name in clean.fields.keys() - changed)
    with suppress(ValueError):  # then vLLM refuses it too
        assert not _leaks(json.loads(clean.data, object_pairs_hook=tuple))


@contextmanager
def pieces_of(size):
    """JSON of over this size is then large."""
    with (
        patch.object(pieces, "PIECE_BYTES", size),
        patch.multiple(large_json, PIECE_BYTES=size, WHOLE_BYTES=size),
    ):
        yield


def _outcome(read, data):
    try:
        return read(data)
    except UNREADABLE:
        return UNREADABLE


def json_in_pieces(data):
    """The first byte sets the size of the pieces. They must give what one call gives."""
    size, data = 16 + sum(data[:1]) % 64, data[1:]
    whole = _outcome(msgspec.json.decode, data)
    fields = _outcome(msgspec.json.Decoder(dict[str, msgspec.Raw]).decode, data)
    items = _outcome(msgspec.json.Decoder(list[msgspec.Raw]).decode, data)
    # A name has to fit in a piece.
    if any(len(name) > size for name in _STRING.findall(data) if name.endswith(b":")):
        return
    with pieces_of(size), suppress(large_json.TooLarge):
        # A long value is not checked here, so these two may accept more.
        if fields is not UNREADABLE:
            assert list(large_json.split_object(data).items()) == list(fields.items())
        if items is not UNREADABLE:
            assert list(large_json.split_array(data)) == items
        # Unlike equality, this tells 1 from true, and one order of keys from another.
        assert repr(_outcome(large_json.decode, data)) == repr(whole)


def form(data):
    head = RequestHead("", named={b"content-type": b"multipart/form-data; boundary=b"})
    with suppress(BodyError):
        first = AudioRequest.read(head, data)
        again = AudioRequest.read(head, first.answer_body("id"))
        assert (again.model, again.answer_body("id")) == (first.model, first.answer_body("id"))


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
    json_in_pieces: [
        b'\x00{"a":[1,{"b":"\\\\\\"],\\ud83d\\ude00\xe2\x82\xac and more"},[[]]], "c" : -0.5,"a":[true,"{"]}',
        b'\x03 ["a long string, with a \\n in it",{"k":{"k":[null,1e3,"the same again"]}}] ',
    ],
    form: [_PART % (b"model", b"m") + _PART % (b"vllm_xargs", b'{"kv_transfer_params":1}') + b"--b--\r\n"],
}
