"""The router's tokens for generated requests, beside those of vLLM's own conversions and renderers."""

import json
import os
import shutil
import subprocess
import sys
from datetime import date
from pathlib import Path

import msgspec
import pytest

from kvrouter.dispatch.resume import WorkerQuestions
from kvrouter.prompt import reader as reader_module
from kvrouter.prompt import remote
from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.routes import ROUTES
from tests.prompt.corpus import PARTS_PROBE, STRING_PROBE
from tests.prompt.generated import harmony_requests, requests
from tests.prompt.models import THINKING_TEMPLATE, body, write_gpt_oss
from tests.real_vllm.test_tokens import our_ids, sdist_templates
from tests.real_vllm.workers import MODEL, vllm_python
from tests.support.stage import until

PATHS = ("/v1/chat/completions", "/v1/messages", "/v1/responses")
HARMONY_START = 200006
# Kimi K3's tokenizer builds its prompts. This stands in for it, and shows all that vLLM gives it.
KIMI_PROBE = (
    # vLLM also tries it in plain Jinja, with no tools and another tojson.
    "{% if tools is defined %}{{ [messages, tools] | tojson(sort_keys=true) }}{% endif %}"
    "{{ thinking }}|{{ thinking_effort }}|{{ tool_choice }}|{{ response_format }}|{{ add_generation_prompt }}"
)
SYSTEM_FIRST = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
TEMPLATES = {
    "strings": STRING_PROBE,
    "parts": PARTS_PROBE,
    "system first": SYSTEM_FIRST + STRING_PROBE,
    "thinking": THINKING_TEMPLATE,
    # It takes `none` for its default effort, so vLLM turns thinking down to `low`.
    "always thinking": "{{ 'low' if reasoning_effort == 'low' else 'high' }}{{ messages | tojson }}",
}


@pytest.fixture(scope="module")
def oracle():
    reading, writing = os.pipe()
    command = [vllm_python(), Path(__file__).with_name("oracle.py"), str(writing)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], text=True) as process:
        os.close(writing)
        with open(reading) as replies:

            def ask(cases, template=None, mode="auto", tokenizer=MODEL):
                print(json.dumps([MODEL, tokenizer, mode, template, cases]), file=process.stdin, flush=True)
                return json.loads(replies.readline())

            yield ask
            process.kill()


def compare(bodies, ours, theirs):
    """Returns how many vLLM refuses. The router's tokens for those do not matter."""
    refusals = [each for each in theirs if isinstance(each, str)]
    for request, own, real in zip(bodies, ours, theirs, strict=True):
        assert own == real or isinstance(real, str), json.dumps(request)
    return refusals


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("path", PATHS)
def test_generated_requests(oracle, path, name):
    bodies, encoder = requests(path, 150), load_encoder(TokenizerSource(MODEL, TEMPLATES[name]))
    theirs = oracle([(path, each) for each in bodies], TEMPLATES[name])
    refusals = compare(bodies, [our_ids(encoder, path, each) for each in bodies], theirs)
    assert len(refusals) <= 15, refusals[:3]


@pytest.mark.parametrize("path", PATHS[1:])
def test_generated_requests_with_the_templates_of_the_sdist(oracle, path):
    bodies, compared = requests(path, 8), 0
    for template in sdist_templates().values():
        template = template.replace("strftime_now(", "(")  # the clock moves between the two renders
        encoder = load_encoder(TokenizerSource(MODEL, template))
        theirs = oracle([(path, each) for each in bodies], template)
        compared += len(bodies) - len(
            compare(bodies, [our_ids(encoder, path, each) for each in bodies], theirs)
        )
    assert compared > 200


@pytest.mark.parametrize("name", ["strings", "system first"])
@pytest.mark.parametrize("path", PATHS)
def test_generated_requests_to_gpt_oss(oracle, tmp_path, path, name):
    encoder = load_encoder(TokenizerSource(write_gpt_oss(tmp_path), TEMPLATES[name]))
    bodies = harmony_requests(path, 100)
    day = None
    while day != date.today():  # the prompts hold the date, which may change between the two renders
        day = date.today()
        theirs = oracle([(path, each) for each in bodies], TEMPLATES[name], "harmony")
        ours = [our_ids(encoder, path, each) for each in bodies]
    refusals = compare(bodies, ours, theirs)
    assert not refusals, refusals[:3]


@pytest.mark.parametrize("path", PATHS)
async def test_without_the_harmony_library_gpt_oss_is_rendered_by_a_worker(
    oracle, tmp_path, monkeypatch, path
):
    answers = []

    async def post(route, data):
        (ids,) = oracle([(route.removesuffix("/render"), json.loads(data))], STRING_PROBE, "harmony")
        answers.append(ids)
        return msgspec.json.encode({"error": ids} if isinstance(ids, str) else {"token_ids": ids})

    monkeypatch.setitem(sys.modules, "openai_harmony", None)
    monkeypatch.setattr(remote, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 60)
    reader = PromptReader()
    reader.prepare("m", TokenizerSource(write_gpt_oss(tmp_path)), post)
    await until(lambda: not reader.loading)
    for number, each in enumerate(harmony_requests(path, 20)):
        prompt = await reader.read(ROUTES[path](body(each | {"cache_salt": str(number)})), "m", "")
        assert prompt.token_ids(prompt.exact) == answers[-1]
        assert answers[-1][0] == HARMONY_START
    reader.close()
    assert reader.counts["worker"] == 20


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    """Mistral's own tokenizer, from the library that vLLM renders with."""
    folder = tmp_path_factory.mktemp("tekken")
    (packaged, *_) = sorted(
        Path(vllm_python()).parents[1].glob("lib/*/site-packages/mistral_common/data/tekken*.json")
    )
    shutil.copy(packaged, folder / "tekken.json")
    return str(folder)


@pytest.mark.parametrize("mode", ["deepseek_v32", "deepseek_v4", "mistral", "kimi_k3", "auto"])
@pytest.mark.parametrize("path", PATHS)
async def test_a_worker_gives_the_same_tokens_through_tokenize(oracle, tekken, monkeypatch, path, mode):
    """Four of vLLM's renderers in Python, and a template whose tokenizer the router lacks."""
    setup = {"mode": mode, "tokenizer": tekken if mode == "mistral" else MODEL}
    if mode == "auto":
        setup["template"] = THINKING_TEMPLATE
    if mode == "kimi_k3":
        setup["template"] = KIMI_PROBE

    async def post(route, data):
        if route.endswith("/render"):
            return b"{}"
        if route.endswith("/count_tokens"):
            (ids,) = oracle([("/v1/messages", {**json.loads(data), "max_tokens": 1})], **setup)
            return msgspec.json.encode({"input_tokens": len(ids)})
        (ids,) = oracle([(route, json.loads(data))], **setup)
        return msgspec.json.encode({"error": ids} if isinstance(ids, str) else {"tokens": ids})

    monkeypatch.setattr(remote, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 60)
    reader = PromptReader()
    reader.prepare("m", TokenizerSource("/no/tokenizer"), post)
    await until(lambda: not reader.loading)
    bodies = requests(path, 80)
    prompts = [await reader.read(ROUTES[path](body(each)), "m", "") for each in bodies]
    reader.close()
    theirs = oracle([(path, each) for each in bodies], **setup)
    refusals = compare(bodies, [prompt.token_ids(prompt.exact) for prompt in prompts], theirs)
    assert len(refusals) <= (60 if mode == "mistral" else 20), refusals[:3]


@pytest.mark.parametrize(
    ("setup", "fields", "reasoning", "content", "written"),
    [
        ({"template": THINKING_TEMPLATE}, {}, "Let me", "", "Let me"),
        ({"template": THINKING_TEMPLATE}, {}, "Hm.\n", "\n\nIt is", "Hm.\n</think>\n\nIt is"),
        ({"mode": "deepseek_v32"}, {"reasoning_effort": "high"}, "Hm.", "It is", "Hm.</think>It is"),
        ({"mode": "deepseek_v4"}, {"reasoning_effort": "high"}, "Hm.", "It is", "Hm.</think>It is"),
        ({"mode": "deepseek_v4"}, {"reasoning_effort": "none"}, "", "It is", "It is"),
    ],
)
async def test_a_broken_answer_gets_the_marks_around_its_reasoning_back(
    oracle, setup, fields, reasoning, content, written
):
    async def fetch(target, request):
        (ids,) = oracle([(target.decode(), json.loads(request.body.data))], **setup)
        return msgspec.json.encode({"tokens": ids})

    request = ROUTES[PATHS[0]](body({"messages": [{"role": "user", "content": "Why?"}], **fields}))
    generated = await WorkerQuestions(request, request.prompt(), fetch).tokenize_answer(
        reasoning, content, in_reasoning=not content
    )
    vocabulary = load_encoder(TokenizerSource(MODEL)).tokenizer
    assert generated.token_ids == vocabulary.encode(written, False)
