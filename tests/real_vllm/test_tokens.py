"""The router's token ids equal those that a real worker computes."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import xxhash

import kvrouter
from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.template import Template
from kvrouter.protocols.body import Body
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.routes import ROUTES
from tests.prompt.corpus import CHATS, COMPLETION_BODIES, PARTS_PROBE, STRING_PROBE
from tests.real_vllm.workers import MODEL, required_path, vllm_python

# Templates refuse a few of the chats, such as those whose roles do not alternate. These refuse more.
USUALLY_MOST_REFUSED = 5
MOST_REFUSED = {
    "tool_chat_template_functiongemma": 40,
    "tool_chat_template_granite_20b_fc": 14,
    "tool_chat_template_hunyuan_a13b": 14,
}


def sdist_templates():
    sdist = Path(required_path("KVROUTER_VLLM_SDIST", "the folder of vLLM's unpacked sdist"))
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(sdist.glob("examples/*.jinja"))}


def pytest_generate_tests(metafunc):
    if "sdist_template" in metafunc.fixturenames:
        templates = sdist_templates()
        metafunc.parametrize(("template_name", "sdist_template"), templates.items(), ids=list(templates))


@pytest.fixture(scope="module")
def worker(vllm_pair):
    with httpx.Client(base_url=vllm_pair[1].url, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def encoder():
    return load_encoder(TokenizerSource(MODEL))


class Refused(Exception):
    """The worker's message."""


def engine_ids(worker, path, body):
    """Each prompt's ids by the code that serves `path`. Raises Refused."""
    # Under any other tool_choice the worker needs a tool parser. The prompt is the same.
    choice = {"tool_choice": "none"} if body.get("tools") else {}
    reply = worker.post(f"{path}/render", json={"model": MODEL, "max_tokens": 1, **body, **choice})
    if reply.status_code == 400:
        raise Refused(reply.json()["error"]["message"])
    rendered = reply.raise_for_status().json()
    return [each["token_ids"] for each in (rendered if isinstance(rendered, list) else [rendered])]


def our_ids(encoder, path, body):
    prompt = encoder.encode(ROUTES[path](Body(json.dumps(body).encode())))
    return prompt.token_ids(prompt.exact)


def compare_chats(worker, template):
    """Asserts that each chat has the worker's ids, or that the template fails on it in both places.

    Returns the names of those that it fails on.
    """
    encoder = load_encoder(TokenizerSource(MODEL, template))
    assert encoder.status == "exact"
    refused = []
    for name, body in CHATS.items():
        ours = our_ids(encoder, CHAT, body)
        try:
            theirs = engine_ids(worker, CHAT, {**body, "chat_template": template})
        except Refused as why:
            # A refusal that the template does not explain would leave the chat unchecked.
            assert not ours, f"only the worker refuses {name!r}: {why}"
            refused.append(name)
        else:
            assert [ours] == theirs, name
    return refused


@pytest.mark.parametrize("name", COMPLETION_BODIES)
def test_completions(worker, encoder, name):
    body = COMPLETION_BODIES[name]
    first, *others = engine_ids(worker, COMPLETIONS, body)
    prompt = encoder.encode(ROUTES[COMPLETIONS](Body(json.dumps(body).encode())))
    assert prompt.token_ids(prompt.exact) == first
    assert prompt.batched_tokens == sum(map(len, others))


@pytest.mark.parametrize("name", CHATS)
def test_chat_with_the_models_own_template(worker, encoder, name):
    assert [our_ids(encoder, CHAT, CHATS[name])] == engine_ids(worker, CHAT, CHATS[name])


@pytest.mark.parametrize("probe", [STRING_PROBE, PARTS_PROBE], ids=["string", "parts"])
def test_templates_see_the_same_variables(worker, probe):
    assert compare_chats(worker, probe) == []


def test_chat_with_a_template_from_the_sdist(worker, template_name, sdist_template):
    # The clock moves between the two renders, so a template that prints it prints its format instead.
    refused = compare_chats(worker, sdist_template.replace("strftime_now(", "("))
    assert len(refused) <= MOST_REFUSED.get(template_name, USUALLY_MOST_REFUSED), refused


def test_the_sdist_has_templates_of_both_content_formats():
    formats = [Template(text).wants_parts for text in sdist_templates().values()]
    assert min(formats.count(True), formats.count(False)) >= 3


def test_generation_uses_the_rendered_ids(worker, encoder):
    body = {"model": MODEL, **CHATS["several turns"], "max_tokens": 1, "return_token_ids": True}
    assert worker.post(CHAT, json=body).json()["prompt_token_ids"] == our_ids(encoder, CHAT, body)


ENCODE_STDIN = """
import json, sys, tokenizers
from kvrouter.protocols.body import Body
from kvrouter.prompt.encoder import load_encoder
from kvrouter.protocols.routes import ROUTES
from kvrouter.prompt.files import TokenizerSource

encoder = load_encoder(TokenizerSource(sys.argv[1]))
requests = [ROUTES[path](Body(json.dumps(body).encode())) for path, body in json.load(sys.stdin)]
prompts = list(map(encoder.encode, requests))
assert not {"torch", "transformers", "vllm"} & set(sys.modules)
print(json.dumps([tokenizers.__version__, [prompt.token_ids(prompt.exact) for prompt in prompts]]))
"""


def test_the_tokenizers_release_beside_vllm_gives_the_same_ids(worker, tmp_path):
    for package in (kvrouter, xxhash):  # all that vLLM's environment lacks
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    cases = [(CHAT, body) for body in CHATS.values()]
    cases += [(COMPLETIONS, body) for body in COMPLETION_BODIES.values()]
    output = subprocess.check_output(
        [vllm_python(), "-c", ENCODE_STDIN, MODEL],
        input=json.dumps(cases).encode(),
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
    )
    version, ours = json.loads(output)
    assert version.startswith("0.23.")
    assert ours == [engine_ids(worker, path, body)[0] for path, body in cases]
