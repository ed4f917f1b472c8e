import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.blocks import TOKEN_BYTES, Prompt
from kvrouter.prompt.encoder import Encoder
from kvrouter.protocols.body import Body
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.large_json import MAX_DECODED_BYTES
from kvrouter.protocols.media import MEDIA_TOKENS
from kvrouter.protocols.routes import ROUTES
from kvrouter.protocols.text import MAX_TEXT
from tests.prompt.corpus import AGAIN, ANSWER, ASK, HEADER, PARTS_PROBE, WEATHER, chat, said, text
from tests.prompt.models import body, encoder_for

CACHED = {"cache_control": {"type": "ephemeral"}}
PICTURE = "c2VjcmV0cyE" * 10_000


def as_text(path, fields):
    prompt = Encoder().encode(ROUTES[path](body(fields)))
    assert prompt.exact == 0
    return prompt


@pytest.mark.parametrize(
    ("path", "first", "second"),
    [
        (CHAT, chat(ASK, tools=[WEATHER]), chat(ASK, ANSWER, AGAIN, tools=[WEATHER])),
        (COMPLETIONS, {"prompt": "Once upon a time"}, {"prompt": "Once upon a time there was"}),
        (
            "/v1/responses",
            {"input": ASK["content"], "instructions": "Be brief."},
            {"input": [ASK, ANSWER, AGAIN], "instructions": "Be brief."},
        ),
        (
            "/v1/messages",
            chat(said("user", [text(ASK["content"], **CACHED)]), system=[text(HEADER + "1"), text("Hi")]),
            chat(ASK, ANSWER, AGAIN, system=[text(HEADER + "2"), text("Hi")]),
        ),
    ],
)
def test_the_next_turn_extends_the_last(path, first, second):
    before, after = as_text(path, first), as_text(path, second)
    assert 4 <= before.length < after.length
    assert after.tokens.startswith(before.tokens)


@pytest.mark.parametrize(
    ("path", "fields", "tokens", "batched"),
    [
        ("/v1/embeddings", {"input": ["abcd", "efghijkl"]}, b"abcd", 2),
        ("/v1/embeddings", {"input": [1, 2]}, b"\1\0\0\0\2\0\0\0", 0),
        ("/v2/embed", {"texts": ["abcde"]}, b"abcd", 0),
        ("/v1/rerank", {"documents": ["doc", "more"], "query": "why"}, b"why\ndoc\nmore", 0),
        ("/v1/score", {"text_1": "one", "text_2": "four"}, b"one\nfour", 0),
        ("/v1/chat/completions/batch", chat([said("user", "Hi!")], [said("user", "Yo!")]), b"user\nHi!", 2),
        ("/v1/systemone", {"state": {"a": "left"}}, b"left", 0),
    ],
)
def test_each_routes_prompt_fields(path, fields, tokens, batched):
    assert as_text(path, fields) == Prompt(tokens, batched_tokens=batched)


@pytest.mark.parametrize("path", ["/tokenize", "/detokenize", "/v1/messages/count_tokens"])
def test_routes_that_run_no_model_have_no_prompt(encoder, path):
    assert encoder.encode(ROUTES[path](body(chat(ASK, prompt="abcd")))) == Prompt()


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "document", "source": {"type": "base64", "data": data}},
        lambda data: {"type": "audio_embeds", "audio_embeds": data},
        lambda data: {"image_url": data},
        lambda data: f"data:image/png;base64,{data}",
    ],
)
def test_media_count_by_digest_not_by_size(part):
    one, other = (as_text("/v1/messages", chat(said("user", [part(PICTURE + end)]))) for end in "AB")
    assert MEDIA_TOKENS <= one.length < MEDIA_TOKENS + 9
    assert one.tokens != other.tokens


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda: "word " * (MAX_TEXT // 4), MAX_TEXT),
        (lambda: "w" * MAX_DECODED_BYTES, MAX_TEXT),
        (lambda: [{"image_url": "a"}] * 50_000, MAX_TEXT),
        (lambda: [{"image_url": "data:image/png;base64," + "A" * MAX_DECODED_BYTES}], 5000),
    ],
    ids=["long text", "huge body", "many images", "huge image"],
)
def test_absurd_bodies_give_a_bounded_prompt(encoder, make, most):
    prompt = encoder.encode(ROUTES[CHAT](body(chat(said("user", make())))))
    assert prompt.exact == 0
    assert 0 < len(prompt.tokens) <= most


@pytest.mark.parametrize("value", ["[" * 900 + "]" * 900, "1e999", "9" * 5000, '{"image_url": 1e999}'])
def test_json_at_the_decoders_limits(encoder, value):
    data = f'{{"system": "abcd", "messages": {value}, "cache_salt": {value}}}'
    assert encoder.encode(ROUTES[CHAT](Body(data.encode()))).tokens == b"abcd"


NAMES = (
    "messages prompt token_ids input tools role content type text image_url function tool_calls features"
    " cache_salt prompt_embeds content_parts truncate_prompt_tokens chat_template_kwargs user system"
)
KEYS = st.sampled_from(NAMES.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


def test_any_json_gives_a_consistent_prompt(tmp_path):
    encoder = encoder_for(tmp_path, PARTS_PROBE)

    @settings(deadline=None, derandomize=True)
    @given(st.dictionaries(KEYS, VALUES, max_size=4))
    def check(fields):
        for path in (CHAT, COMPLETIONS, "/inference/v1/generate", "/v1/responses"):
            prompt = encoder.encode(ROUTES[path](Body(json.dumps(fields).encode())))
            assert len(prompt.tokens) == prompt.length * TOKEN_BYTES
            assert 0 <= prompt.exact <= prompt.length
            assert isinstance(prompt.salt, str)

    check()
