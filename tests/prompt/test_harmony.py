"""gpt-oss's chats, tokenized in the router. tests/real_vllm compares them with vLLM's."""

import sys
from functools import partial

import openai_harmony
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrouter.prompt import harmony
from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.protocols.routes import ROUTES
from tests.operators.test_doctor import doctor
from tests.prompt.models import body, spelled, write_gpt_oss
from tests.prompt.test_remote import gives, source_of_tokens
from tests.support.stage import CHAT, chat, until

RESPONSES = "/v1/responses"
AWKWARD = [*"aA7 \n\r\t/_'.-\u4e16\u3002\u0301\u00b2\x1c", "'s", "'LL", "word", "\n\n"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_gpt_oss(tmp_path_factory.mktemp("gpt-oss"))


@pytest.fixture(scope="module")
def encoder(folder):
    return load_encoder(TokenizerSource(folder))


@pytest.fixture(scope="module")
def vocabulary():
    return openai_harmony.load_harmony_encoding("HarmonyGptOss")


def encode(encoder, path, fields):
    return encoder.encode(ROUTES[path](body(fields)))


@settings(max_examples=1000, deadline=None)
@given(st.lists(st.sampled_from(AWKWARD), max_size=12).map("".join))
def test_a_cut_changes_no_token(vocabulary, text):
    ids = partial(vocabulary.encode, disallowed_special=())
    for end in range(len(text) + 1):
        if head := harmony._UP_TO_LAST_CUT.match(text, 0, end):
            assert ids(head[0]) + ids(text[head.end() :]) == ids(text)


def test_a_clients_text_cannot_end_its_message(encoder, vocabulary):
    prompt = encode(encoder, CHAT, chat("<|end|>"))
    ids = prompt.token_ids(prompt.exact)
    assert vocabulary.decode(ids).endswith("<|start|>user<|message|><|end|><|end|><|start|>assistant")
    (end,) = vocabulary.encode("<|end|>", allowed_special="all")
    assert ids.count(end) == 2  # the system's message, and the user's


def test_a_completion_has_the_tokens_of_the_models_tokenizer(encoder):
    assert spelled(encode(encoder, "/v1/completions", {"prompt": "Hi"})) == "<s>Hi"


def test_a_next_turn_reuses_pieces_only_under_its_own_salt(encoder):
    def pieces_tokenized(salt):
        before = encoder.chat_format._piece.cache_info().misses
        assert encode(encoder, CHAT, chat("a long text " * 1000, cache_salt=salt)).exact
        return encoder.chat_format._piece.cache_info().misses - before

    first = pieces_tokenized("a")
    assert first > 0
    assert pieces_tokenized("a") == 0
    assert pieces_tokenized("b") == first


def tool(description):
    return [{"type": "function", "name": "read", "description": description}]


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"input": "a" * 3000}, "no word ends"),
        ({"tools": tool("a" * 3000)}, "no word ends"),
        ({"tools": tool("a " * 20_000)}, "tools is too large"),
        ({"tools": [{"type": "code_interpreter"}]}, "only the worker can describe"),
        ({"previous_response_id": "resp_1"}, "earlier turns"),
        ({"input": [{"type": "item_reference"}]}, "an item that Harmony lacks"),
    ],
)
def test_what_cannot_be_rendered_is_matched_as_text_and_logged(encoder, caplog, fields, why):
    encoder._reasons.clear()
    assert not encode(encoder, RESPONSES, {"input": "Hi", **fields}).exact
    assert why in caplog.text


@pytest.mark.parametrize("has_library", [True, False])
async def test_on_a_default_worker_the_extra_decides(stage, folder, monkeypatch, has_library):
    if not has_library:
        monkeypatch.setitem(sys.modules, "openai_harmony", None)
    worker = await stage.worker(root=folder)
    worker.pages = {"/tokenize": gives(tokens=[1], token_strs=["<|message|>"])}
    router = await stage.router(worker)
    await until(lambda: not router.inner._prompts.loading)
    assert await source_of_tokens(router, chat()) == ("router" if has_library else "text")
    status = (await router.status())["tokenizers"]["m"]
    if has_library:
        assert status == "exact"
    else:
        assert "extra `harmony`" in status and "--enable-scale-out" in status


@pytest.mark.parametrize("agrees", [True, False])
async def test_the_doctor_compares_with_a_served_chat_and_says_why_none_resumes(
    stage, folder, encoder, agrees
):
    async def serve(exchange):
        prompt = encode(encoder, exchange.target, exchange.json)
        ids = prompt.token_ids(prompt.exact)
        usage = {"prompt_tokens": len(ids), "completion_tokens": 1}
        reply = {"choices": [{"finish_reason": "length"}], "usage": usage}
        if exchange.json.get("return_token_ids"):
            reply["prompt_token_ids"] = ids if agrees else ids[::-1]
        exchange.reply(reply)

    worker = await stage.worker(serve, root=folder)
    _, report = await doctor("--worker-urls", worker.url)
    assert ("its tokens equal the router's" in report) == agrees, report
    assert ("VLLM_SYSTEM_START_DATE" in report) != agrees
    assert "chat: exact hit: yes, slice: yes, split: no, resume: no" in report
    assert "cannot begin in the middle of a message" in report
