import pytest

from kvrouter.prompt.encoder import Encoder
from kvrouter.protocols.body import Body
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.routes import ROUTES
from tests.prompt.models import BOS, END, body


@pytest.mark.parametrize(
    ("fields", "ids", "batched"),
    [
        ({"prompt": "é<|end|>"}, [BOS, 0xC3, 0xA9, END], 0),
        ({"prompt": "ab", "add_special_tokens": False}, [*b"ab"], 0),
        ({"prompt": "ab", "add_special_tokens": "false"}, [*b"ab"], 0),
        ({"prompt": [7, 8]}, [7, 8], 0),
        ({"prompt": ["a", "bc", "d"]}, [BOS, *b"a"], 5),
        ({"prompt": [[7], [8, 9]]}, [7], 2),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 3}, [BOS, *b"ef"], 0),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 3, "truncation_side": "left"}, [*b"def"], 0),
        ({"prompt": "abcdef", "truncate_prompt_tokens": 3, "truncation_side": "right"}, [BOS, *b"ab"], 0),
        ({"prompt": "ab", "truncate_prompt_tokens": -1}, [BOS, *b"ab"], 0),
        ({"prompt": [1, 2, 3], "truncate_prompt_tokens": 2}, [2, 3], 0),
    ],
)
def test_exact_ids(encoder, fields, ids, batched):
    prompt = encoder.encode(ROUTES[COMPLETIONS](body(fields)))
    assert (prompt.token_ids(prompt.length), prompt.exact, prompt.batched_tokens) == (ids, len(ids), batched)


@pytest.mark.parametrize(
    ("path", "field"), [(COMPLETIONS, "prompt"), ("/inference/v1/generate", "token_ids")]
)
def test_token_ids_need_no_tokenizer(path, field):
    prompt = Encoder().encode(ROUTES[path](body({field: [5, 6, 7], "cache_salt": "pepper"})))
    assert (prompt.token_ids(prompt.exact), prompt.salt) == ([5, 6, 7], "pepper")


def test_a_byte_order_mark_and_a_repeated_key_are_read_as_vllm_reads_them():
    prompt = Encoder().encode(ROUTES[COMPLETIONS](Body(b'\xef\xbb\xbf{"prompt": [1], "prompt": [2]}')))
    assert prompt.token_ids(prompt.exact) == [2]


@pytest.mark.parametrize("fields", [{"prompt": [-1]}, {"prompt": []}, {"prompt": "a", "prompt_embeds": "AA"}])
def test_what_is_not_a_sequence_of_ids_is_never_called_exact(encoder, fields):
    assert encoder.encode(ROUTES[COMPLETIONS](body(fields))).exact == 0


def test_rendered_media_keep_equal_placeholder_ids_apart():
    def with_image(media_hash):
        places = {"image": [{"offset": 2, "length": 3}]}
        features = {"mm_hashes": {"image": [media_hash]}, "mm_placeholders": places}
        fields = {"token_ids": [1, 2, 9, 9, 9, 3], "features": features}
        return Encoder().encode(ROUTES["/inference/v1/generate"](body(fields)))

    cat, dog = with_image("cat"), with_image("dog")
    assert (cat.token_ids(cat.exact), cat.length) == ([1, 2], 6)
    assert cat.tokens == with_image("cat").tokens != dog.tokens
