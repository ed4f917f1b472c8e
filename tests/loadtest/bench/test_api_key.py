"""Where `bench` and `calibrate` send a key, and that they never show it."""

import asyncio
import os
from contextlib import asynccontextmanager

import pytest

from kvrouter_loadtest.bench.api_key import without_key
from tests.support.command import kvrouter

KEY = "sk-very-secret"
commands = pytest.mark.parametrize("command", ["bench", "calibrate"])


@asynccontextmanager
async def endpoint(reply):
    heads = []

    async def answer(reader, writer):
        heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(f"{reply}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", heads


async def refusal(folder, *words):
    async with kvrouter(*words, env=os.environ | {"OPENAI_API_KEY": KEY}, cwd=folder) as process:
        shown = b"".join(await process.communicate()).decode()
    assert process.returncode == 2 and KEY not in shown
    return shown


@commands
async def test_the_environments_key_is_not_sent_unasked(command, tmp_path):
    async with endpoint("HTTP/1.1 401 -") as (url, heads):
        assert "--api-key-env OPENAI_API_KEY" in await refusal(tmp_path, command, url)
    assert heads and KEY not in "".join(heads)


@commands
async def test_a_key_that_is_asked_for_does_not_follow_a_redirect(command, tmp_path):
    async with (
        endpoint("HTTP/1.1 200 -") as (elsewhere, redirected),
        endpoint(f"HTTP/1.1 307 -\r\nLocation: {elsewhere}/v1/models") as (url, heads),
    ):
        assert "HTTP 307" in await refusal(tmp_path, command, url, "--api-key-env", "OPENAI_API_KEY")
    assert f"Bearer {KEY}" in heads[0] and redirected == []


@commands
async def test_a_key_that_comes_back_in_a_broken_reply_is_not_shown(command, tmp_path):
    async with endpoint(f"Bearer {KEY}") as (url, _):
        assert "***" in await refusal(tmp_path, command, url, "--api-key", KEY)


async def test_a_key_given_in_place_of_its_variable_is_not_shown(tmp_path):
    async with endpoint("HTTP/1.1 200 -") as (url, heads):
        assert "not set" in await refusal(tmp_path, "bench", url, "--api-key-env", KEY)
    assert heads == []


def test_a_key_is_hidden_inside_json_too():
    assert without_key(r'a/"b, a/\"b, a\/\"b', 'a/"b') == "***, ***, ***"
