from contextlib import AsyncExitStack

import pytest
import uvloop
from hypothesis import settings

from tests.support.redis_server import RedisServer
from tests.support.stage import Stage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
async def stage():
    async with AsyncExitStack() as stack:
        yield Stage(stack)


@pytest.fixture
def redis(tmp_path):
    server = RedisServer(tmp_path).start()
    yield server
    server.stop()
