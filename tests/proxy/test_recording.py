"""`serve --record`, on real sockets."""

import asyncio
import json
import os
import resource
import subprocess
import sys

import pytest

from kvrouter.errors import InputError
from kvrouter.telemetry import trace_file
from kvrouter.telemetry.recorder import Tally
from kvrouter_loadtest.trace import read_trace
from tests.support.scripted import DONE, event, token
from tests.support.stage import CHAT, COMPLETIONS, chat, ids, until

ROLE = b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n'


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def seven_tokens(exchange):
    exchange.reply({"choices": [{"text": "x"}], "usage": {"completion_tokens": 7}})


async def test_ids_are_equal_exactly_as_far_as_prefixes_are(stage, path):
    router = await stage.router(await stage.worker(seven_tokens, models=("m", "other")), record=str(path))
    for tokens, fields in [
        (ids(1100), {}),
        (ids(1100), {}),
        (ids(1101), {}),
        (ids(512, seed=1) + ids(1100)[512:], {}),
        (ids(1100), {"cache_salt": "tenant"}),
        (ids(1100), {"model": "other"}),
    ]:
        await router.complete(tokens, **fields)
    await router.stop()
    first, again, longer, *strangers = (line["hash_ids"] for line in lines(path))
    assert len(first) == 3 and again == first
    assert longer[:2] == first[:2] and longer[2] != first[2]
    assert len({*first, *(id_ for each in strangers for id_ in each)}) == 12
    assert {line["output_length"] for line in lines(path)} == {7}


async def test_a_restart_adds_to_the_file_with_a_new_salt(stage, path):
    old = '{"timestamp": 90000, "input_length": 1, "output_length": 1, "hash_ids": [0]}'
    path.write_text(old)
    worker = await stage.worker()
    for _ in range(2):
        router = await stage.router(worker, record=str(path))
        await router.post(CHAT, json=chat("a secret"))
        await router.stop()
    _, first, second = lines(path)
    assert path.read_text().startswith(old) and "secret" not in path.read_text()
    assert set(first) == {"timestamp", "input_length", "output_length", "hash_ids"}
    assert 90000 <= first["timestamp"] <= second["timestamp"]
    assert first["hash_ids"] != second["hash_ids"]


async def test_a_file_that_is_no_trace_is_left_alone(stage, path):
    path.write_text("port: 1\n")
    worker = await stage.worker()
    with pytest.raises(InputError, match="other than a trace"):
        await stage.router(worker, record=str(path))
    assert path.read_text() == "port: 1\n"
    with pytest.raises(InputError, match="No such file"):
        await stage.router(worker, record=str(path.parent / "missing" / "trace"))


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    ("reply", "tokens"),
    [
        (ROLE + token() + token('\ndata: "completion_tokens": 99') + DONE, 2),
        (token("two words") + event({"usage": {"completion_tokens": 123}}) + DONE, 123),
        (event({"usage": {"output_tokens": 0}}) + token() + event({"usage": {"output_tokens": 45}}), 45),
        (json.dumps({"usage": {"completion_tokens": 67}, "prompt_token_ids": ids(500)}).encode(), 67),
    ],
    ids=["events", "usage", "messages", "whole"],
)
def test_tokens_are_counted_however_the_reply_is_cut(reply, tokens, size):
    tally = Tally()
    for start in range(0, len(reply), size):
        tally(reply[start : start + size])
    assert tally.tokens == tokens


async def test_refused_failed_and_abandoned_requests_are_offered_load(stage, path):
    async def script(exchange):
        if (fate := exchange.json.get("user")) is None:
            await seven_tokens(exchange)
        elif fate.isdigit():
            exchange.reply({}, int(fate))
        else:
            exchange.start_stream()
            exchange.write(token() * 2)
            await exchange.stall() if fate == "stall" else exchange.write(b"")

    router = await stage.router(await stage.worker(script), record=str(path))
    await router.complete(ids(1))
    await router.complete(ids(2), user="429")
    await router.complete(ids(3), user="500", max_tokens=5)
    await router.complete(ids(4), user="cut", stream=True)
    async with router.http.stream("POST", COMPLETIONS, json={"prompt": ids(5), "user": "stall"}) as reply:
        await anext(reply.aiter_raw())
    await router.complete(ids(6), user="400")
    await router.post("/tokenize", json={"prompt": "text"})
    await router.post(COMPLETIONS, content=b"{")
    await router.stop()
    seen = {line["input_length"]: (line.get("status"), line["output_length"]) for line in lines(path)}
    assert seen == {1: (None, 7), 2: (429, 7), 3: (500, 5), 4: (502, 7), 5: (499, 2)}


async def test_a_running_recording_can_be_analyzed(stage, path):
    async def script(exchange):
        if len(exchange.json["prompt"]) == 1024:
            await until(path.read_bytes)
        exchange.stream(token(), token(), token(), DONE)

    worker = await stage.worker(script)
    router = await stage.router(worker, record=str(path))
    slow = asyncio.create_task(router.complete(ids(1024), stream=True))
    await until(lambda: worker.requests)
    await asyncio.sleep(0.005)  # so that the timestamps differ
    await router.complete(ids(3072), stream=True)
    await slow
    await until(lambda: len(lines(path)) == 2)
    assert [line["input_length"] for line in lines(path)] == [3072, 1024]
    assert [request.input_length for request in read_trace(path).requests] == [1024, 3072]
    command = [sys.executable, "-m", "kvrouter", "analyze", path, "--json"]
    found = json.loads(await asyncio.to_thread(subprocess.check_output, command))
    assert (found["mean_input_tokens"], found["mean_output_tokens"], found["ideal_hit_rate"]) == (
        2048,
        3,
        0.25,
    )


async def test_a_stuck_disk_holds_up_no_request(stage, path, caplog, monkeypatch):
    monkeypatch.setattr(trace_file, "MAX_BUFFERED_BYTES", 1000)
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as pipe:
        while pipe.write(b"\n" * 4096):
            pass
        router = await stage.router(await stage.worker(), record=str(path))
        assert {(await router.complete(ids(10))).status_code for _ in range(30)} == {200}
        assert caplog.text.count("the disk is too slow") == 1
        written = pipe.read(1 << 20)
        await router.stop()
        assert 0 < len((written + (pipe.read(1 << 20) or b"")).strip()) <= 1000


def test_a_full_disk_is_logged_once_and_leaves_whole_lines(path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))

    script = f"""if True:
        from kvrouter.telemetry.trace_file import Appender, open_trace
        file = Appender(open_trace({str(path)!r})[0])
        for _ in range(10):
            file.add(b"x" * 69 + b"\\n")
        file.close()
    """
    result = subprocess.run(
        [sys.executable, "-Bc", script], preexec_fn=limit, capture_output=True, check=True
    )
    assert result.stderr.count(b"Requests are missing") == 1
    assert path.read_bytes() == (b"x" * 69 + b"\n") * 4
