"""The router's own deciding core in front of engine models, in virtual time. Deterministic."""

from kvrouter_loadtest.simulator.client import Client
from kvrouter_loadtest.simulator.fleet import Fleet
from kvrouter_loadtest.simulator.simulation import Result, Simulation, simulate

__all__ = ["Client", "Fleet", "Result", "Simulation", "simulate"]
