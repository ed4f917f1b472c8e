import pytest

from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_loadtest.engine import EngineConfig


@pytest.fixture
async def fleet(stage):
    return await stage.stack.enter_async_context(emulated_fleet(2, EngineConfig(cache_tokens=200_000)))


@pytest.fixture
def split(fleet):
    return "--prefill", fleet.urls[0], "--decode", fleet.urls[1], "--vllm-pd-disaggregation"
