"""A router process with one live stream, whose stalls are measured while something else happens."""

import asyncio
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from benchmarks.cpu import timed_router
from benchmarks.cpu.canned import STEP_SECONDS, CannedServer
from benchmarks.cpu.checkout import python_of
from benchmarks.cpu.rig import Contender
from benchmarks.cpu.traffic import Client, small_chat
from kvrouter.http.upstream import Pool
from kvrouter_loadtest.bench.router_process import router_process

POLL_SECONDS = 0.1
GIVE_UP_SECONDS = 300


@dataclass
class Stall:
    added_gap: float  # all in seconds
    longest_turn: float
    cpu: float
    elapsed: float


async def until(condition: Callable[[], bool]) -> None:
    while not condition():
        await asyncio.sleep(POLL_SECONDS)


async def get(url: str, path: str, key: str) -> tuple[int, bytes]:
    """Not through httpx, whose own work would show as a gap."""
    reply = await Pool(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).acquire()
    try:
        reply.send(b"GET", path.encode(), f"authorization: Bearer {key}\r\n".encode(), b"")
        page = await reply.read_all(1 << 30)
    finally:
        reply.close()
    return reply.status, page


class StreamingRouter:
    def __init__(self, stack: AsyncExitStack, worker: CannedServer) -> None:
        self.worker = worker
        self.key = secrets.token_hex(16)  # the operator's
        self._stack = stack
        folder = Path(stack.enter_context(TemporaryDirectory()))
        self._config = folder / "kvrouter.yaml"
        self._turns = folder / "turns"
        self._arrivals: list[float] = []

    def configure(self, urls: list[str], more: str = "") -> None:
        self.write_config(f"worker_urls: [{', '.join([self.worker.url, *urls])}]\n{more}")

    def write_config(self, text: str) -> None:
        draft = self._config.with_suffix(".draft")
        draft.write_text(text)
        draft.replace(self._config)

    async def start(self, checkout: Path, client_key: str = "") -> None:
        python = self._stack.enter_context(python_of(checkout))
        command = [*python, timed_router.__file__, str(self._turns)]
        flags = ["--config", str(self._config), "--admin-key", self.key, "--log-level", "error"]
        self.url, operator_url, pid = await self._stack.enter_async_context(router_process(flags, command))
        self.process = Contender(Client(self.url), pid, operator_url)
        self._stack.callback(self.process.client.close)
        self._stream = asyncio.create_task(
            self.process.client.send(small_chat(1_000_000), client_key, self._arrivals)
        )
        self._stack.callback(self._stream.cancel)
        await self._next_chunks()

    async def page(self, path: str) -> bytes:
        status, page = await get(self.process.operator_url, path, self.key)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}")
        return page

    async def workers(self) -> list[dict[str, Any]]:
        workers: list[dict[str, Any]] = msgspec.json.decode(await self.page("/status"))["workers"]
        return workers

    async def measure(self, work: Callable[[], Awaitable[object]]) -> Stall:
        await self._next_chunks()
        del self._arrivals[:-1]
        self._turns.write_text("")
        began = time.monotonic()
        cpu_before = self.process.cpu_seconds
        async with asyncio.timeout(GIVE_UP_SECONDS):
            await work()
        await self._next_chunks()
        gaps = [later - earlier for earlier, later in pairwise(self._arrivals)]
        return Stall(
            added_gap=max(0, max(gaps) - STEP_SECONDS),
            longest_turn=max(map(float, self._turns.read_text().split()), default=0),
            cpu=self.process.cpu_seconds - cpu_before,
            elapsed=time.monotonic() - began,
        )

    async def _next_chunks(self) -> None:
        """A stall that is under way has then ended."""
        seen = len(self._arrivals)
        await until(lambda: len(self._arrivals) > seen + 3 or self._stream.done())
        if self._stream.done():
            raise RuntimeError("the live stream ended") from self._stream.exception()


@asynccontextmanager
async def canned_server(blocks: int, tokenizer: str) -> AsyncIterator[CannedServer]:
    server = CannedServer([{"id": "m", "root": tokenizer}], blocks)
    await server.start()
    try:
        yield server
    finally:
        await server.stop()


@asynccontextmanager
async def streaming_router(
    blocks: int = 1000, tokenizer: str = "/no/tokenizer"
) -> AsyncIterator[StreamingRouter]:
    """It is yet to be configured and started."""
    async with AsyncExitStack() as stack:
        worker = await stack.enter_async_context(canned_server(blocks, tokenizer))
        yield StreamingRouter(stack, worker)
