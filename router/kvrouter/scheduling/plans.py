"""The ways to run a request. A plan's load is already on its workers' ledgers."""

from typing import ClassVar

from msgspec import Struct

from kvrouter.fleet.flight import Flight
from kvrouter.fleet.worker import Worker


class Placement(Struct):
    """One leg, on its worker."""

    worker: Worker
    flight: Flight


class Whole(Struct):
    """One worker prefills and answers."""

    answer: Placement
    prefill: ClassVar[None] = None


class Split(Struct):
    """One worker prefills, and another reads its KV and answers."""

    answer: Placement
    prefill: Placement


class Slice(Struct):
    """A worker prefills the start of the prompt. The request then waits again."""

    prefill: Placement
    answer: ClassVar[None] = None


Plan = Whole | Split | Slice
