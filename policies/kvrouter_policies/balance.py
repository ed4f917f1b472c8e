"""Policies that ignore the cache."""

import random
from collections.abc import Sequence
from itertools import count
from weakref import WeakKeyDictionary

from kvrouter import Policy, Request, Worker


class RoundRobin(Policy):
    """The worker that has waited longest for its turn, so that models and legs each keep their own cycle."""

    def __init__(self) -> None:
        self._turns = count()
        self._last_turn: WeakKeyDictionary[Worker, int] = WeakKeyDictionary()

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        worker = min(workers, key=lambda worker: self._last_turn.get(worker, -1))
        self._last_turn[worker] = next(self._turns)
        return worker


class Random(Policy):
    """Any worker."""

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        return random.choice(workers)


class PowerOfTwo(Policy):
    """The less loaded of two random workers."""

    def choose(self, request: Request, workers: Sequence[Worker]) -> Worker:
        return min(random.sample(workers, min(2, len(workers))), key=lambda worker: worker.in_flight)
