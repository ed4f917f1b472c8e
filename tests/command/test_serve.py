"""`kvrouter serve` as a process."""

import asyncio
import socket
import subprocess
import sys

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.scripted import DONE, token
from tests.support.stage import CHAT, chat, until

SERVE = [sys.executable, "-m", "kvrouter", "serve"]


async def start(stage, *flags):
    ports = ["--port", "0", "--prometheus-port", "0"]
    process = await asyncio.create_subprocess_exec(*SERVE, *ports, *flags, stderr=subprocess.PIPE)
    stage.stack.push_async_callback(process.wait)
    stage.stack.callback(lambda: process.returncode is None and process.kill())
    url = (await asyncio.wait_for(process.stderr.readuntil(b", with the"), 30)).split()[-3].decode()
    http = httpx.AsyncClient(base_url=url.rstrip(","), trust_env=False, timeout=20)
    return process, await stage.stack.enter_async_context(http)


async def test_it_listens_on_loopback_while_nothing_else_answers(stage):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        legs = ["--prefill", f"http://{address}", "9000", "--decode", f"http://127.0.0.1:{free_port()}"]
        _, http = await start(stage, *legs, "--vllm-pd-disaggregation", "--redis-url", f"redis://{address}")
        assert http.base_url.host == "127.0.0.1"
        assert [(await http.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]


async def test_sigterm_lets_a_stream_finish_and_logs_hold_no_secrets(stage):
    async def script(exchange):
        exchange.start_stream()
        exchange.write(token())

    worker = await stage.worker(script, key="secret-key")
    process, http = await start(
        stage, "--worker-urls", worker.url, "--api-key", "secret-key", "--log-level", "debug"
    )
    body, headers = chat("secret prompt", stream=True), {"authorization": "Bearer secret-key"}
    request = asyncio.create_task(http.post(CHAT, json=body, headers=headers))
    await until(lambda: worker.requests)
    process.terminate()
    log = await process.stderr.readuntil(b"Stopping")
    worker.requests[0].write(DONE)
    worker.requests[0].write(b"")
    assert (await request).content == token() + DONE
    assert await process.wait() == 0
    log += await process.stderr.read()
    assert b"secret" not in log
    assert b"Traceback" not in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--policy", "fastest"],
            "unknown policy 'fastest'; choose from cache_aware, consistent_hash, goodput",
        ),
        (["--config", "/no/such.yaml"], "cannot read /no/such.yaml"),
        (["--slo-ttft-ms", "soon"], "--slo-ttft-ms: Expected `float"),
        (["--port", "BUSY"], "the port is in use (choose another with --port)"),
        (["--port", "0", "--prometheus-port", "BUSY"], "choose another with --prometheus-port"),
    ],
)
def test_a_bad_flag_is_one_line_and_status_2(flags, message):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        flags = [flag.replace("BUSY", str(busy.getsockname()[1])) for flag in flags]
        command = [*SERVE, "--log-level", "error", "--worker-urls", f"http://127.0.0.1:{free_port()}", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert message in result.stderr
