import asyncio
import json
import shlex
import signal
import socket
from functools import partial
from pathlib import Path

import httpx
import pytest

from kvrouter.errors import InputError
from kvrouter_loadtest.bench.router_process import router_process
from kvrouter_loadtest.emulator import emulated_fleet
from tests.support.command import kvrouter

emulate = partial(kvrouter, "emulate")


async def test_the_printed_command_routes_to_the_fleet():
    async with emulate("--workers", "2", "--port", "0", "--block-size", "16", "--json") as process:
        fleet = json.loads(await process.stdout.readuntil(b"\n}\n"))
        assert (fleet["emulated"], len(fleet["workers"]), fleet["block_size"]) == (True, 2, 16)
        assert Path(fleet["tokenizer"], "tokenizer.json").exists()
        flags = shlex.split(fleet["serve_command"])[2:]
        async with router_process(flags) as router, httpx.AsyncClient(trust_env=False, verify=False) as http:
            body = {"model": fleet["model"], "prompt": "baba " * 40}
            assert (await http.post(f"{router.url}/v1/completions", json=body)).status_code == 200
            worker = fleet["workers"][1]
            source = (await http.get(f"{worker['url']}/kv_event_sources")).json()["0"]
            assert source["endpoint"] == worker["kv_events"]
            assert source["replay_endpoint"] == worker["kv_events_replay"]
        process.terminate()
        assert await process.wait() == 0
        assert not Path(fleet["tokenizer"]).exists()


async def test_it_says_that_it_is_emulated_and_when_it_fell_behind():
    async with emulate("--workers", "1", "--port", "0") as process:
        text = (await process.stdout.readuntil(b"Ctrl-C")).decode()
        assert "These workers are emulated" in text
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            assert (await http.get(f"{text.split()[-2]}/health")).status_code == 200
        process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(0.3)
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGINT)
        _, errors = await process.communicate()
    assert process.returncode == 0 and b"falling behind" in errors


async def test_ports_are_consecutive_and_a_busy_one_is_named():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        # The port below is this test's to take too, or else it is the one that is named.
        with pytest.raises(InputError, match=rf":({port}|{port - 1}): the port is in use"):
            async with emulated_fleet(2, port=port - 1):
                pass
    async with emulated_fleet(1, port=port) as fleet:
        assert fleet.urls == [f"http://127.0.0.1:{port}"]
