"""A conversation's earlier turns are not tokenized again, and that changes no token and no key."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.blocks import chain, root_key
from kvrouter.prompt import history
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.routes import ROUTES
from tests.prompt.models import added_token, body, encoder_for

PIECES = ["a", "b", " ", "\n", "é", "<|start|>", "<|end|>", "<|", "x" * 1500]
MERGES = [("a", "b"), ("Ġ", "Ġ")]


def turn(contents, **fields):
    return body({"messages": [{"role": "user", "content": each} for each in contents], **fields})


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    remembering, plain = (encoder_for(tmp_path_factory.mktemp("model"), merges=MERGES) for _ in range(2))
    assert plain._history
    plain._history = None
    return remembering, plain


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 9), st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(["", "s"])
        )
    )
)
def test_tokens_and_keys_are_those_of_the_whole_text(encoders, turns):
    contents = ["x" * 2000]
    for kept, text, salt in turns:
        contents = [*contents[: 10 - kept], text]
        quick, slow = (encoder.encode(ROUTES[CHAT](turn(contents, cache_salt=salt))) for encoder in encoders)
        quick.adapter = "lora" * (kept == 1)
        assert (quick.tokens, quick.exact, quick.salt) == (slow.tokens, slow.length, salt)
        assert quick.keys("m", 16) == chain(root_key("m", quick.adapter, salt), slow.tokens, 16)


def test_only_new_text_is_tokenized_but_never_across_salts(tmp_path):
    encoder, sizes = encoder_for(tmp_path), []
    pack = encoder.tokenizer.pack
    encoder.tokenizer.pack = lambda text, special: sizes.append(len(text)) or pack(text, special)

    def tokenized(*contents, **fields):
        sizes.clear()
        encoder.encode(ROUTES[CHAT](turn(contents, **fields)))
        return sum(sizes) // 1000

    system, first = "s" * 5000, "f" * 3000
    assert [tokenized(system, first), tokenized(system, first, "n" * 1000)] == [8, 1]
    assert [tokenized(system, "o" * 2000), tokenized(system, first, cache_salt="x")] == [2, 8]


def test_it_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 200_000)
    encoder = encoder_for(tmp_path)
    for number in range(20):
        encoder.encode(ROUTES[CHAT](turn([f"{number}" * 3000])))
    kept = encoder._history._known.values()
    assert 100_000 < sum(len(each.text) + 7 * each.prompt.length for each in kept) <= 200_000


def test_texts_that_differ_in_one_character_are_told_apart(encoders):
    for place in range(2 * history.SAMPLE_STEP):
        opening = "x" * place + "y" + "x" * (3000 - place)
        quick, slow = (encoder.encode(ROUTES[CHAT](turn([opening, "next"]))) for encoder in encoders)
        assert quick.tokens == slow.tokens


def test_no_text_is_cut_before_a_token_that_takes_the_spaces_on_its_left(tmp_path):
    greedy = {
        str(number): added_token(name) | {"lstrip": True}
        for number, name in ((257, "<|start|>"), (258, "<|end|>"))
    }
    assert encoder_for(tmp_path, added_tokens_decoder=greedy)._history is None
