"""Runs emulated workers in the current event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter_loadtest.emulator.app import build_app
from kvrouter_loadtest.emulator.nixl import SideChannel
from kvrouter_loadtest.emulator.pacer import Pacer
from kvrouter_loadtest.emulator.publisher import EventEncoding, Publisher
from kvrouter_loadtest.emulator.worker import Worker
from kvrouter_loadtest.engine import Engine, EngineConfig, Link
from kvrouter_loadtest.vocabulary import write_tokenizer


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the program that runs the fleet."""
        yield


class ServedWorker:
    def __init__(self, worker: Worker, tokenizer_folder: str) -> None:
        self.engine: Engine = worker.engine
        self._publisher = worker.publisher
        # Naming the protocol makes asyncio turn Nagle's algorithm off, which would delay tokens.
        listener = socket.socket(proto=socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = build_app(worker, tokenizer_folder)
        self._server = _EmbeddedServer(
            uvicorn.Config(app, lifespan="off", ws="none", log_config=None, access_log=False)
        )
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def wait_started(self) -> None:
        while not self._server.started:
            if self._serving.done():
                self._serving.result()
            await asyncio.sleep(0)

    async def stop(self) -> None:
        """As in a crash: open connections are cut. May be called again."""
        for server in self._server.servers:
            server.close()
        self._server.should_exit = True
        while not self._serving.done():
            for connection in list(self._server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self._serving], timeout=0.05)
        if self._publisher:
            await self._publisher.close()


@dataclass(frozen=True, slots=True)
class Fleet:
    workers: list[ServedWorker]
    tokenizer_folder: str

    @property
    def urls(self) -> list[str]:
        return [worker.url for worker in self.workers]

    async def stop(self) -> None:
        await asyncio.gather(*(worker.stop() for worker in self.workers))


@asynccontextmanager
async def emulated_fleet(
    workers: int = 2,
    config: EngineConfig | None = None,
    *,
    events: EventEncoding | None = "map",
    replay: bool = True,
    speed: float = 1.0,
) -> AsyncIterator[Fleet]:
    """Workers on free loopback ports. Any can prefill for any other. Their time runs `speed` times faster."""
    config = config or EngineConfig()
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="kvrouter-tokenizer-"))
        write_tokenizer(Path(folder))
        encoder = load_encoder(TokenizerSource(location=folder))
        pacer = Pacer(speed)
        stack.callback(pacer.stop)
        side_channel = SideChannel(Link(pacer.clock))
        fleet = Fleet([], folder)
        stack.push_async_callback(fleet.stop)
        for _ in range(workers):
            publisher = Publisher(config.block_size, events, replay) if events else None
            fleet.workers.append(
                ServedWorker(Worker(config, pacer, encoder, side_channel, publisher), folder)
            )
            await fleet.workers[-1].wait_started()
        yield fleet
