"""Seeded workloads: a shape says what the sessions are like, and `generate` says when they start."""

# ruff: noqa: RUF009 (LogNormal is frozen)

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice
from typing import ClassVar, Protocol

from kvrouter_loadtest.workloads.chat_sessions import AgentShape, ChatShape, LogNormal
from kvrouter_loadtest.workloads.workload import MAX_ID, Session, Turn, Workload, first_requests

# Gaps between starts are gamma-distributed. This is their standard deviation over their mean.
ARRIVALS = {"poisson": 1.0, "bursty": 3.0}


class Shape(Protocol):
    block_size: ClassVar[int]

    def sessions(self, rng: random.Random, new_ids: Iterator[int]) -> Iterator[Session]:
        """Without end, and without start times."""


@dataclass(frozen=True, slots=True)
class DocumentShape:
    """Single questions about a library of documents. Lengths are in tokens."""

    block_size: ClassVar[int] = 64

    documents: int = 100
    # The document of rank k is asked about in proportion to 1 / k ** zipf.
    zipf: float = 1.0
    document: LogNormal = LogNormal(8000, 0.5, 30000)
    question: LogNormal = LogNormal(100, 0.7, 1000)
    answer: LogNormal = LogNormal(150, 0.6, 600)

    def sessions(self, rng: random.Random, new_ids: Iterator[int]) -> Iterator[Session]:
        size = self.block_size
        library = [_ids(new_ids, self.document.tokens(rng), size) for _ in range(self.documents)]
        popularity = list(accumulate(rank**-self.zipf for rank in range(1, self.documents + 1)))
        while True:
            document = rng.choices(library, cum_weights=popularity)[0]
            question = self.question.tokens(rng)
            hash_ids = document + _ids(new_ids, question, size)
            yield Session(0.0, (Turn(len(document) * size + question, self.answer.tokens(rng), hash_ids),))


@dataclass(frozen=True, slots=True)
class RandomShape:
    """Prompts of one length that share nothing."""

    block_size: ClassVar[int] = 512

    input_length: int = 1024
    output_length: int = 128

    def sessions(self, rng: random.Random, new_ids: Iterator[int]) -> Iterator[Session]:
        while True:
            hash_ids = _ids(new_ids, self.input_length, self.block_size)
            yield Session(0.0, (Turn(self.input_length, self.output_length, hash_ids),))


SHAPES: dict[str, Shape] = {
    "chat": ChatShape(),
    "agents": AgentShape(),
    "documents": DocumentShape(),
    "random": RandomShape(),
}


def generate(
    shape: Shape, rate: float, duration: float, seed: int = 0, arrivals: str = "poisson"
) -> Workload:
    """Exactly `rate` requests a second, in whole sessions that start over about `duration` seconds.

    The seed alone picks the sessions, so runs at other rates or with other arrivals can be compared.
    """
    contents = random.Random(f"contents {seed}")
    times = random.Random(f"times {seed}")
    # Another seed's prompts must not find these in a live worker's cache.
    new_ids = count(contents.randrange(MAX_ID // 2))
    sessions = first_requests(shape.sessions(contents, new_ids), rate * duration)
    gaps = [times.gammavariate(ARRIVALS[arrivals] ** -2, 1) for _ in sessions[1:]]
    starts = accumulate(gaps, initial=0.0)
    timed = (replace(session, start=start) for session, start in zip(sessions, starts, strict=True))
    return Workload(tuple(timed), shape.block_size).at_rate(rate)


def _ids(new_ids: Iterator[int], tokens: int, block_size: int) -> tuple[int, ...]:
    return tuple(islice(new_ids, math.ceil(tokens / block_size)))
