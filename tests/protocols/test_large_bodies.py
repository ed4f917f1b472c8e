"""Large JSON is read in pieces, to the same values as in one call."""

import json
import random

import msgspec
import pytest
from msgspec import Raw

from kvrouter import pieces
from kvrouter.http.headers import RequestHead
from kvrouter.protocols import large_json
from kvrouter.protocols.body import Body
from kvrouter.protocols.chat import ChatRequest
from kvrouter.protocols.completions import CompletionRequest
from kvrouter.protocols.errors import BodyError

PIECE = 64
LONG = "a" * (2 << 20)
WORDS = ("a", "\\", '"', '\\"', ",", "]", "{", ":", " ", "\n", "é", "€", "😀")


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
