import asyncio
import random
from contextlib import AsyncExitStack

import pytest
import uvloop
from hypothesis import settings

from tests.support.processes import RouterProcess
from tests.support.redis_server import RedisServer
from tests.support.stage import Stage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def seeded():
    """Policies draw from the shared generator."""
    random.seed(0)


@pytest.fixture
async def stage():
    async with AsyncExitStack() as stack:
        yield Stage(stack)
        async with asyncio.timeout(60):  # a teardown that hangs must fail
            await stack.aclose()


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path).start()
    yield server
    server.stop()


@pytest.fixture
def serve(stage, tmp_path, redis):
    """Starts a router as a process, with a real Redis. `config` is the text of its file."""

    def start(workers, *flags, config="{}"):
        (path := tmp_path / "kvrouter.yaml").write_text(config)
        flags = "--redis-url", redis.url, "--config", path, *flags
        return RouterProcess(stage.stack, tmp_path, workers, *flags).start()

    return start


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a plugin known to the processes that the test starts."""

    def write(group, name, attribute, source):
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1")
        (info / "entry_points.txt").write_text(f"[kvrouter.{group}]\n{name} = {name}:{attribute}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return write
