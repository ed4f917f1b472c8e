"""Large JSON is read in pieces, to the same values as in one call."""

import json
import random
import sys
import tracemalloc

import msgspec
import pytest
from msgspec import Raw

from kvrouter import pieces
from kvrouter.http.headers import RequestHead
from kvrouter.http.multipart import Form
from kvrouter.protocols import large_json
from kvrouter.protocols.audio import AudioRequest
from kvrouter.protocols.body import Body
from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.errors import BodyError
from kvrouter.protocols.media import digest
from tests.fuzz.targets import json_in_pieces

PIECE = 64
LONG = "a" * (2 << 20)
WORDS = ("a", "\\", '"', '\\"', ",", "]", "{", ":", " ", "\n", "é", "€", "😀")
DAMAGE = (
    b"",
    b" " * 90,
    b'"a":0,',
    rb"\ud83d",
    rb"\ude00",
    b"\xff",
    b"\0",
    *(bytes([c]) for c in b'[]{},:"\\'),
)


@pytest.fixture
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(large_json, "PIECE_BYTES", PIECE)
    monkeypatch.setattr(large_json, "WHOLE_BYTES", PIECE)


def read(fields):
    return ChatRequest.read(RequestHead(""), json.dumps(fields).encode())


def random_value(rng, depth):
    kind = rng.randrange(4 if depth else 2)
    if kind == 0:
        return rng.choice([None, True, 12345, -0.5])
    if kind == 1:
        return "".join(rng.choices(WORDS, k=rng.choice([0, 3, 100])))
    values = [random_value(rng, depth - 1) for _ in range(rng.randrange(7))]
    if kind == 2:
        return values
    return {"".join(rng.choices(WORDS, k=2)): value for value in values}


def random_json(rng):
    fields = {name: random_value(rng, 3) for name in "abc"}
    text = json.dumps(fields, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1, 40]))
    return f" {text}\n".encode()


def test_pieces_give_the_same_values_wherever_they_are_cut(tiny_pieces):
    rng = random.Random(0)
    for _ in range(150):
        data = random_json(rng)
        assert large_json.decode(data) == json.loads(data)
        assert Body(data).fields == msgspec.json.decode(data, type=dict[str, Raw])
        assert json.loads(Body(data).edited({"b": [1]})) == json.loads(data) | {"b": [1]}


def damaged(rng, data):
    """Perhaps still valid, and perhaps with a key twice."""
    for _ in range(rng.randrange(3)):
        start = rng.randrange(len(data) + 1)
        end = start + rng.choice([0, 0, 1, 5, len(data)])
        data = data[:start] + rng.choice(DAMAGE) + data[end:]
    return data


def awkward_json(rng):
    text = json.dumps(random_value(rng, 3), ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
    opening, closing = rng.choice([("", ""), ("[", "]"), ('{"a":1,"b":2,"a":', "}")])
    depth = rng.choice([1, 1, 15, 20])
    return damaged(rng, (opening * depth + text + closing * depth).encode())


def test_pieces_accept_and_refuse_what_one_call_does():
    rng = random.Random(0)
    for _ in range(200):
        json_in_pieces(rng.randbytes(1) + awkward_json(rng))


def test_a_lone_quote_is_not_a_string():
    with pytest.raises(msgspec.DecodeError):
        large_json.decode(b'"' + b" " * len(LONG))


@pytest.mark.parametrize(
    "shape", ['{"a":"X"', '{"a":"X}', '{"a":"X",}', '{"a" "X"}', '{"a":["X"}', '{"a":"X"},{"b":1}', '["X"]']
)
def test_a_large_body_with_a_broken_outline_is_refused(shape):
    with pytest.raises(BodyError):
        Body(shape.replace("X", LONG).encode())


def test_no_call_decodes_much_of_a_large_body(monkeypatch):
    sizes = []

    def recorded(decode):
        return lambda data: sizes.append(len(data)) or decode(data)

    monkeypatch.setattr(large_json, "_decode", recorded(large_json._decode))
    monkeypatch.setattr(large_json, "_split", recorded(large_json._split))
    messages = [{"role": "user", "content": text} for text in [LONG, *["word " * 200] * 2000]]
    assert read({"messages": messages}).prompt().messages == messages
    assert sum(sizes) > 4_000_000
    assert max(sizes) < 2 * pieces.PIECE_BYTES


def peak_bytes(job):
    tracer = sys.gettrace()
    sys.settrace(None)  # under coverage's tracer, CPython extends no string in place
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        sys.settrace(tracer)


def test_a_long_string_is_never_copied_whole():
    data = json.dumps(LONG * 4).encode()
    assert peak_bytes(lambda: large_json.decode(data)) < 1.25 * len(data)


@pytest.mark.parametrize("shape", ["éX", "Xé"])
def test_a_long_string_beyond_ascii_is_not_decoded(shape):
    with pytest.raises(large_json.TooLarge):
        large_json.decode(json.dumps(shape.replace("X", "a" * large_json.MAX_WIDE_CHARS)).encode())


def test_large_media_are_hashed_to_their_end_without_a_copy():
    first, second = ([{"image_url": {"url": LONG + end}}] for end in "ab")
    assert digest(first) != digest(second)
    assert peak_bytes(lambda: digest(first)) < len(LONG) / 2


def test_the_parts_of_a_form_are_freed_as_one(monkeypatch):
    freed = []
    monkeypatch.setattr(pieces, "free_in_background", freed.append)
    part = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n%b\r\n'
    data = part % b"one" + part % b"" + part % b"two" + b"--b--\r\n"
    form = Form(b"multipart/form-data; boundary=b", data)
    assert freed == [b"onetwo"]
    assert list(form.values(b"file")) == [b"one", b"", b"two"]


def test_cleaning_a_repeated_field_does_not_multiply_a_form():
    part = b'--b\r\nContent-Disposition: form-data; name="vllm_xargs"\r\n\r\n%b\r\n'
    long = b'{"kv_transfer_params":1,"a":"%b"}' % (b"a" * 10_000)
    data = part % b"{}" * 100 + part % long + b"--b--\r\n"
    head = RequestHead("", named={b"content-type": b"multipart/form-data; boundary=b"})
    sent = AudioRequest.read(head, data).answer_body("id")
    assert len(sent) < len(data)
    assert b"kv_transfer_params" not in sent


def test_what_was_joined_before_an_error_is_freed_in_the_background_too(monkeypatch):
    def parts():
        yield b"start"
        raise BodyError("it is malformed")

    freed = []
    monkeypatch.setattr(pieces, "free_in_background", freed.append)
    with pytest.raises(BodyError):
        pieces.joined(parts())
    assert freed == [b"start"]


def test_a_million_token_ids_are_decoded_but_many_lists_are_not():
    ids = list(range(1_000_000))
    assert CompletionRequest.for_one_token("m", ids).prompt().prompt == ids
    body = read({"model": "m", "tools": [[]] * 100_001}).body
    assert isinstance(body.get("tools"), Raw)
    assert body.get("model") == "m"


def test_brackets_in_text_are_not_containers():
    messages = [{"role": "user", "content": "[]" * 200_000}]
    assert read({"messages": messages}).body.get("messages") == messages


def test_a_long_setting_is_not_decoded():
    request = read({"priority": [0] * 100_000, "n": [0] * 100_000})
    assert isinstance(request.priority, Raw)
    assert not request.plain


def test_too_many_fields_are_refused():
    read(dict.fromkeys(range(large_json.MAX_FIELDS), 0))
    with pytest.raises(BodyError, match="fields"):
        read(dict.fromkeys(range(large_json.MAX_FIELDS + 1), 0))


def test_nesting_is_followed_across_pieces():
    deep = LONG
    for level in range(130):
        deep = ["a" * 4000 * (level % 2), deep]
    with pytest.raises(BodyError, match="nested"):
        read({"a": deep})


def test_a_large_body_loses_its_transfer_params_and_has_its_media_renamed():
    part = {"uuid": "1", "image_url": {"url": LONG}}
    request = read(
        {
            "messages": [{"content": [part]}, {"content": "b"}],
            "features": {"kwargs_data": LONG, "mm_hashes": {"image": ["1"]}},
            "vllm_xargs": {"padding": LONG, "kv_transfer_params": {}},
        }
    )
    request.confine(lambda name: "own", salted=True)
    assert json.loads(request.answer_body("id")) == {
        "messages": [{"content": [part | {"uuid": "own"}]}, {"content": "b"}],
        "features": {"kwargs_data": LONG, "mm_hashes": {"image": ["own"]}},
        "vllm_xargs": {"padding": LONG},
        "cache_salt": "own",
    }


def test_a_word_is_found_across_two_pieces():
    for shift in range(7):
        assert pieces.contains(bytes(pieces.PIECE_BYTES - shift) + b'"uuid"', (b'"uuid"',))
