"""The canned workers, a Redis, and any of the routers in front of them."""

import asyncio
import os
import shutil
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks.cpu.canned import BLOCK_SIZE, BLOCKS, CannedWorker
from benchmarks.cpu.traffic import Client, small_chat
from kvrouter.errors import InputError
from kvrouter.prompt.encoder import Encoder, load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter_loadtest.bench.router_process import router_process

WORKERS = 4
OURS, CACHE_AWARE, KV_AWARE, SMG, NGINX, DIRECT = NAMES = (
    *("kvrouter", "vllm-router cache_aware", "vllm-router kv_aware", "smg cache_aware", "nginx", "direct"),
)
_NGINX = """
{user}daemon off; master_process off; error_log stderr; pid nginx.pid; events {{ worker_connections 4096; }}
http {{
  access_log off; client_max_body_size 0; client_body_buffer_size 1m; keepalive_requests 1000000;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream fleet {{ {servers} keepalive 256; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port};
    location / {{
      proxy_pass http://fleet; proxy_http_version 1.1; proxy_set_header Connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class Contender:
    client: Client
    pid: int
    operator_url: str = ""

    @property
    def cpu_seconds(self) -> float:
        """User and system time of all its threads."""
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def status(self) -> httpx.Response:
        async with httpx.AsyncClient(trust_env=False, verify=False) as http:
            return await http.get(f"{self.operator_url}/status")


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _program(name: str) -> str:
    if not (path := shutil.which(name, path=str(Path(sys.executable).parent)) or shutil.which(name)):
        raise InputError(f"{name} is not installed; `./run benchmark` installs it")
    return path


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port: int = listener.getsockname()[1]
    return port


@asynccontextmanager
async def _server(port: int, *command: str) -> AsyncIterator[int]:
    """Gives its process id, once it listens."""
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL)
    try:
        while process.returncode is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            await asyncio.sleep(0.05)
        yield process.pid
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


class Rig:
    def __init__(self, workers: list[CannedWorker], encoder: Encoder, redis_url: str, folder: str) -> None:
        self.workers, self.encoder, self.redis_url, self._folder = workers, encoder, redis_url, folder

    @asynccontextmanager
    async def contender(self, name: str, *more: str, split: bool = False) -> AsyncIterator[Contender]:
        urls = [worker.url for worker in self.workers]
        async with AsyncExitStack() as stack:
            url, operator_url, pid = urls[0], "", os.getpid()
            if name == NGINX:
                servers, port = (
                    " ".join(f"server {each.removeprefix('http://')};" for each in urls),
                    _free_port(),
                )
                (config := Path(self._folder, "nginx.conf")).write_text(
                    _NGINX.format(user="user root root; " * (os.geteuid() == 0), servers=servers, port=port)
                )
                command = _program("nginx"), "-e", "stderr", "-p", self._folder, "-c", str(config)
                url, pid = (
                    f"http://127.0.0.1:{port}",
                    await stack.enter_async_context(_server(port, *command)),
                )
            elif name != DIRECT:
                legs = [
                    word for n, each in enumerate(urls) for word in (("--prefill", "--decode")[n % 2], each)
                ]
                fleet = [*legs, "--vllm-pd-disaggregation"] if split else ["--worker-urls", *urls]
                flags = [
                    "--host",
                    "127.0.0.1",
                    "--prometheus-host",
                    "127.0.0.1",
                    "--log-level",
                    "error",
                    *fleet,
                    *more,
                ]
                process = (
                    router_process([*flags, "--redis-url", self.redis_url])
                    if name == OURS
                    else router_process([*flags, *self._rival_flags(name)], self._rival(name), "/health")
                )
                url, operator_url, pid = await stack.enter_async_context(process)
            contender = Contender(Client(url), pid, operator_url)
            stack.callback(contender.client.close)
            await _wait_until_it_serves(contender.client)
            if name == OURS and (tokens := (await contender.status()).json()["tokenizers"]["m"]) != "exact":
                raise InputError(f"kvrouter would be measured without tokenizing: {tokens}")
            yield contender

    def forget_events(self) -> None:
        """So that the next router has nothing to replay."""
        for worker in self.workers:
            worker.publisher.recent.clear()

    def _rival(self, name: str) -> list[str]:
        return [_program("smg"), "launch"] if name == SMG else [_program("vllm-router")]

    def _rival_flags(self, name: str) -> list[str]:
        flags = ["--policy", name.split()[1]]
        if name == KV_AWARE:
            flags += ["--kv-event-model", "m", "--kv-event-block-size", str(BLOCK_SIZE)]
            for worker in self.workers:
                flags += ["--kv-event-source", f"{worker.url}={worker.publisher.endpoint}"]
                flags += ["--kv-event-replay-source", f"{worker.url}={worker.publisher.replay_endpoint}"]
        return flags


async def _wait_until_it_serves(client: Client) -> None:
    for _ in range(120):
        with suppress(RuntimeError):
            await client.send(small_chat())
            return
        await asyncio.sleep(0.5)
    await client.send(small_chat())


@asynccontextmanager
async def rig(tokenizer: str, blocks: int = BLOCKS) -> AsyncIterator[Rig]:
    async with AsyncExitStack() as stack:
        folder, port = stack.enter_context(TemporaryDirectory()), _free_port()
        flags = "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", folder
        await stack.enter_async_context(_server(port, _program("redis-server"), *flags))
        encoder = load_encoder(TokenizerSource(tokenizer))
        workers = [CannedWorker(tokenizer, encoder, blocks) for _ in range(WORKERS)]
        for worker in workers:
            await worker.start()
            stack.push_async_callback(worker.stop)
        yield Rig(workers, encoder, f"redis://127.0.0.1:{port}", folder)
