"""Emulated vLLM workers: the engine model behind real HTTP and ZMQ."""

from kvrouter_loadtest.emulator.fleet import Fleet, emulated_fleet
from kvrouter_loadtest.emulator.protocol import MODEL_NAME

__all__ = ["MODEL_NAME", "Fleet", "emulated_fleet"]
