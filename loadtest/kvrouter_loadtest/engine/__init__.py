"""A model of a vLLM engine: scheduler, prefix cache, GPU time and KV transfer. Deterministic, with no I/O."""

from kvrouter_loadtest.engine.cache import BlocksRemoved, BlocksStored, CacheEvent
from kvrouter_loadtest.engine.clock import VirtualClock
from kvrouter_loadtest.engine.config import EngineConfig
from kvrouter_loadtest.engine.engine import Engine
from kvrouter_loadtest.engine.sequence import FinishReason, Sequence
from kvrouter_loadtest.engine.timing import H100, LLAMA_3_1_8B, GpuProfile, ModelProfile, StepTimer
from kvrouter_loadtest.engine.transfer import Link, Pin, Pull

__all__ = [
    "H100",
    "LLAMA_3_1_8B",
    "BlocksRemoved",
    "BlocksStored",
    "CacheEvent",
    "Engine",
    "EngineConfig",
    "FinishReason",
    "GpuProfile",
    "Link",
    "ModelProfile",
    "Pin",
    "Pull",
    "Sequence",
    "StepTimer",
    "VirtualClock",
]
