"""Whatever a model writes and however a reply is cut, it reads as the same typed events."""

import json
from itertools import accumulate, pairwise
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrouter.http import sse
from kvrouter.http.errors import UpstreamError
from kvrouter.protocols import large_reply
from kvrouter.protocols.body import Body
from kvrouter.protocols.choices import ChoicesReader
from kvrouter.protocols.events import Delta, Failed, Finished, Usage
from kvrouter.protocols.routes import ROUTES
from tests.support.replies import APIS, frame
from tests.support.scripted import DONE

MISLEADING = {
    "completion_tokens": 900_000_000,
    "usage": {"output_tokens": 0, "completion_tokens": 7},
    "finish_reason": "abort",
    "stop_reason": None,
    "status": "cancelled",
    "error": {"code": 500},
}
SNIPPETS = ["\n\ndata: [DONE]\n\n", '"},"finish_reason":"abort"}]}', "\\", '"', json.dumps(MISLEADING), "é"]
PIECES = st.lists(
    st.sampled_from(SNIPPETS) | st.text('ab "\\\n{}:,', min_size=1, max_size=4), min_size=1, max_size=8
)


def api_request(api, fields):
    return ROUTES[api.path](Body(json.dumps(fields).encode()))


def read(request, chunks):
    reader = request.stream_reader()
    return [event for chunk in chunks for event in reader.feed(chunk)] + reader.end()


def of_kind(kind, events):
    return [event for event in events if isinstance(event, kind)]


@pytest.mark.parametrize("name", APIS)
@given(PIECES, st.integers(1, 8), st.integers(0, 300), st.booleans())
def test_a_stream_gives_its_usage_and_the_client_what_the_worker_would_have(name, pieces, each, size, asks):
    """A `size` of 0 gives a frame at a time, as a worker mostly does."""
    api, tokens = APIS[name], each * len(pieces)
    fields = api.request(stream=True, metadata=MISLEADING, stream_options={"include_usage": asks})
    request = api_request(api, fields)
    frames = api.stream(json.loads(request.answer_body("id")), pieces, tokens)
    data = b"".join(frames)
    events = read(request, [data[at : at + size] for at in range(0, len(data), size)] if size else frames)
    assert b"".join(event.data for event in events) == b"".join(api.stream(fields, pieces, tokens))
    assert [usage.output_tokens for usage in of_kind(Usage, events)] == [tokens]
    assert [len(of_kind(kind, events)) for kind in (Delta, Finished, Failed)] == [len(pieces), 1, 0]


@pytest.mark.parametrize("name", ["Chat", "Completions"])
@given(PIECES, st.lists(st.integers(0, 2000)))
def test_deltas_that_are_known_unparsed_read_as_if_parsed(name, pieces, cuts):
    api = APIS[name]
    request = api_request(api, api.request(stream=True))
    frames = api.stream(json.loads(request.answer_body("id")), ["a", *pieces, "b", "c"], 9)
    data = b"".join(frames)
    ends = sorted({0, *cuts, *accumulate(map(len, frames))})
    with patch.object(ChoicesReader, "_is_usual_delta", return_value=False):
        parsed = read(request, [data])
    assert read(request, [data[start:end] for start, end in pairwise(ends)]) == parsed


@pytest.mark.parametrize("name", APIS)
def test_a_whole_reply_gives_its_own_usage(name):
    api = APIS[name]
    fields = api.request(metadata=MISLEADING)
    reply = json.dumps(api.whole(fields, MISLEADING, 20), separators=(",", ":")).encode()
    assert api_request(api, fields).read_reply(reply) == [Usage(b"", 20)]


def test_usage_that_a_worker_forces_on_every_client_passes():
    api, usage = APIS["Chat"], {"usage": {"completion_tokens": 3}}
    frames = [api.chunk(api.choice("a"), "stop", **usage), frame({"choices": [], **usage}), DONE]
    events = read(api_request(api, api.request(stream=True)), frames)
    assert b"".join(event.data for event in events) == b"".join(frames)


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        (None, {"include_usage": True}),
        ({"continuous_usage_stats": True, "later": 1}, {"later": 1, "include_usage": True}),
        ({"include_usage": "yes"}, {"include_usage": "yes"}),
        ({"include_usage": "False"}, {"include_usage": True}),
        ({"include_usage": 0}, {"include_usage": True}),
        ({"include_usage": "nonsense"}, {"include_usage": "nonsense"}),
        ("nonsense", "nonsense"),
    ],
)
def test_asking_for_usage_turns_nothing_else_on(given, sent):
    api = APIS["Chat"]
    request = api_request(api, api.request(stream=True, stream_options=given))
    assert json.loads(request.answer_body("id"))["stream_options"] == sent


@pytest.mark.parametrize("name", APIS)
@pytest.mark.parametrize(
    ("flag", "streamed"), [("true", True), ("On", True), (1, True), (1.0, True), ("no", False), (2, False)]
)
def test_a_flag_that_vllm_coerces_means_the_same_here_but_is_not_split(name, flag, streamed):
    api = APIS[name]
    request = api_request(api, api.request(stream=flag))
    assert (request.streamed, request.plain) == (streamed, False)
    if name in ("Chat", "Completions"):
        assert ("stream_options" in json.loads(request.answer_body("id"))) == streamed


@pytest.mark.parametrize("name", ["Chat", "Responses"])
@pytest.mark.parametrize(("flag", "hidden"), [(False, True), ("false", True), (0, True), ("yes", False)])
def test_hidden_reasoning_is_known_however_it_is_asked_for(name, flag, hidden):
    api = APIS[name]
    request = api_request(api, api.request(stream=True, include_reasoning=flag))
    events = read(request, api.stream(json.loads(request.answer_body("id")), ["a"], 9))
    assert [usage.has_hidden_tokens for usage in of_kind(Usage, events)] == [hidden]


@pytest.mark.parametrize(("sampling", "limit"), [({"max_tokens": 7}, 7), ({}, None), ("nonsense", None)])
def test_the_limit_of_a_generate_request_is_among_its_sampling_params(sampling, limit):
    fields = {"token_ids": [1], "max_tokens": 99, "sampling_params": sampling}
    assert ROUTES["/inference/v1/generate"](Body(json.dumps(fields).encode())).max_tokens == limit


@given(PIECES, st.integers(1, 300))
def test_only_a_large_replys_own_usage_is_read_and_edited(pieces, size):
    def reply(cached_tokens):
        usage = {"completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": cached_tokens}}
        others = [MISLEADING, *pieces, {"usage": {"prompt_tokens_details": {"cached_tokens": 1}}}]
        return json.dumps({'a"usage': MISLEADING, "b": others, "usage": usage, "c": others}).encode()

    data = reply(500)
    reader = large_reply.LargeReplyReader(api_request(APIS["Chat"], {}), 32, is_json=True)
    with patch.object(large_reply, "MAX_USAGE_BYTES", 100):
        passed = [reader.feed(data[at : at + size], last=False) for at in range(0, len(data), size)]
        passed.append(reader.feed(b"", last=True))
    assert (b"".join(passed), reader.events) == (reply(32), [Usage(b"", 20, 500)])


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_fields_are_read_as_the_standard_has_them(ending):
    line = ending[: len(ending) // 2]
    data = line.join([b": comment", b"event: a", b"id: 1", b"data:one", b"data: two"]) + ending
    framer = sse.Framer()
    frames = [each for byte in data * 2 for each in framer.feed(bytes([byte]))]
    assert [sse.fields(each) for each in frames] == [("a", b"one\ntwo")] * 2


def test_an_event_with_no_end_is_bounded(monkeypatch):
    monkeypatch.setattr(sse, "MAX_FRAME_BYTES", 100)
    with pytest.raises(UpstreamError, match="over 100 bytes"):
        sse.Framer().feed(b"data: " + b"x" * 100)
