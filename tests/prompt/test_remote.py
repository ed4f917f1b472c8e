"""Asking a worker for the tokens of a model whose prompts the router cannot render."""

import json

import pytest

from kvrouter.prompt import remote
from tests.prompt.models import write_model
from tests.support.stage import CHAT, chat, until

RENDER = CHAT + "/render"
IMAGE = {"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a.png"}}


def gives(**answer):
    return lambda exchange: exchange.reply(answer)


def questions(worker, path):
    return [seen.json for seen in worker.probes if seen.target == path and b"asked" in seen.body]


async def router_for(stage, tmp_path, pages, architecture="DeepseekV32ForCausalLM", **flags):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    worker = await stage.worker(root=write_model(tmp_path))
    worker.pages = pages
    return worker, await stage.router(worker, **flags)


async def source_of_tokens(router, body):
    before = dict(router.inner._prompts.counts)
    assert (await router.post(CHAT, json=body)).status_code == 200
    (source,) = [
        name for name in before if await router.metric("kvrouter_prompts_total", tokens=name) > before[name]
    ]
    return source


async def test_tokenize_is_asked_once_for_a_prompt_with_the_fields_that_it_lacks(stage, tmp_path):
    worker, router = await router_for(stage, tmp_path, {"/tokenize": gives(tokens=[1, 2, 3])})
    for salt in ("a", "a", "b"):
        assert (
            await source_of_tokens(router, chat("asked", reasoning_effort="high", cache_salt=salt))
            == "worker"
        )
    variables = [each["chat_template_kwargs"] for each in questions(worker, "/tokenize")]
    assert variables == [{"reasoning_effort": "high", "enable_thinking": True}] * 2
    assert (await router.status())["tokenizers"]["m"].startswith("exact: from the workers' /tokenize")


async def test_a_render_route_gets_the_request_itself_but_never_its_media(stage, tmp_path):
    pages = {RENDER: gives(token_ids=[1, 2]), "/tokenize": gives(tokens=[1, 2, 3])}
    worker, router = await router_for(stage, tmp_path, pages)
    assert await source_of_tokens(router, chat("asked")) == "worker"
    assert await source_of_tokens(router, chat([{"type": "text", "text": "asked"}, IMAGE])) == "text"
    assert questions(worker, RENDER) == [chat("asked")]
    (with_media,) = questions(worker, "/tokenize")
    assert "a.png" not in json.dumps(with_media)


@pytest.mark.parametrize("renders", [False, True])
async def test_harmony_is_taken_only_from_a_render_route(stage, tmp_path, renders):
    pages = {"/tokenize": gives(tokens=[1], token_strs=["<|message|>"])}
    if renders:
        pages[RENDER] = gives(token_ids=[1, 2])
    _, router = await router_for(stage, tmp_path, pages, "GptOssForCausalLM")
    assert await source_of_tokens(router, chat("asked")) == ("worker" if renders else "text")
    assert ("--enable-scale-out" in (await router.status())["tokenizers"]["m"]) != renders


@pytest.mark.parametrize(
    "fault", [lambda exchange: None, lambda exchange: exchange.reply({}, 500), gives(tokens=[-1])]
)
async def test_a_worker_that_gives_no_tokens_costs_only_the_match(stage, tmp_path, monkeypatch, fault):
    worker, router = await router_for(stage, tmp_path, {"/tokenize": gives(tokens=[1])})
    assert await source_of_tokens(router, chat("first")) == "worker"
    monkeypatch.setattr(remote, "DEADLINE_SECONDS", 0.1)
    worker.pages["/tokenize"] = fault
    assert await source_of_tokens(router, chat("second")) == "text"


async def test_where_the_routers_template_is_wrong_a_worker_is_asked_until_that_is_wrong_too(stage, tmp_path):
    _, router = await router_for(stage, tmp_path, {"/tokenize": gives(tokens=[1])}, "LlamaForCausalLM")
    prompts = router.inner._prompts
    await until(lambda: not prompts.loading)
    assert await source_of_tokens(router, chat()) == "router"
    prompts.doubt("m")
    prompts.doubt("m")  # another worker's audit of the same requests
    assert await source_of_tokens(router, chat()) == "worker"
    prompts._loaders["m"].doubted_until -= 100
    prompts.doubt("m")
    assert await source_of_tokens(router, chat()) == "text"


def test_the_answers_that_are_kept_are_bounded(monkeypatch):
    monkeypatch.setattr(remote, "MAX_CACHED_BYTES", 8)
    tokenizer = remote.RemoteTokenizer("m", None)
    asked = [remote.Question("/tokenize", bytes([number]), "") for number in range(3)]
    for each in asked:
        tokenizer.remember(each, b"1234")
    assert [tokenizer.recall(each) for each in asked] == [None, b"1234", b"1234"]
