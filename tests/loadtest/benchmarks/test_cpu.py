"""The CPU benchmark's workers answer as vLLM does, and it runs the checkout that it is given."""

import subprocess

import pytest
from openai import AsyncOpenAI

from benchmarks.cpu.canned import CannedServer
from benchmarks.cpu.checkout import THIS_CHECKOUT, python_of

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture
async def client():
    worker = CannedServer([{"id": "m"}], 100)
    worker.chunk_seconds = 0
    await worker.start()
    async with AsyncOpenAI(base_url=f"{worker.url}/v1", api_key="none") as client:
        yield client
    await worker.stop()


@pytest.mark.parametrize("include_usage", [False, True])
async def test_a_stream_has_a_role_tokens_a_finish_and_usage_only_if_asked(client, include_usage):
    stream = await client.chat.completions.create(
        model="m",
        messages=MESSAGES,
        max_tokens=50,
        stream=True,
        stream_options={"include_usage": include_usage},
    )
    chunks = [chunk async for chunk in stream]
    role, *tokens = [chunk.choices[0] for chunk in chunks if chunk.choices]
    assert (role.delta.role, role.delta.content) == ("assistant", "")
    assert [token.finish_reason for token in tokens] == [None] * 49 + ["length"]
    assert '"City of Light"' in "".join(token.delta.content for token in tokens)
    assert [chunk.usage.completion_tokens for chunk in chunks if chunk.usage] == [50] * include_usage
    assert [chunk for chunk in chunks if chunk.system_fingerprint] == chunks[-1:]


async def test_whole_answers_have_their_own_apis_shape(client):
    chat = await client.chat.completions.create(model="m", messages=MESSAGES)
    completion = await client.completions.create(model="m", prompt=[1, 2])
    assert chat.choices[0].message.content == completion.choices[0].text == "Hi"
    assert chat.usage.completion_tokens == completion.usage.completion_tokens == 1


def test_another_checkout_runs_its_own_code_and_entry_points(tmp_path):
    (tmp_path / "router/kvrouter").mkdir(parents=True)
    (tmp_path / "router/kvrouter/__init__.py").write_text("NAME = 'the other'")
    project = (THIS_CHECKOUT / "pyproject.toml").read_text()
    (tmp_path / "pyproject.toml").write_text(project.replace("\nnixl = ", '\nnixl = "kvrouter:NAME" # '))
    program = (
        "from importlib.metadata import entry_points\n"
        "print([point.load() for point in entry_points(group='kvrouter.connectors', name='nixl')])"
    )
    with python_of(tmp_path) as python:
        assert subprocess.check_output([*python, "-c", program], text=True) == "['the other']\n"
