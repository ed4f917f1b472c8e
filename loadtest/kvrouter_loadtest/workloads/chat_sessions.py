"""Generated conversations: people's chats, and agents' runs."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import ClassVar

from kvrouter_loadtest.workloads.workload import Session, Turn, Workload


@dataclass(frozen=True, slots=True)
class LogNormal:
    median: float
    sigma: float
    cap: float

    def draw(self, rng: random.Random) -> float:
        return min(rng.lognormvariate(math.log(self.median), self.sigma), self.cap)

    def tokens(self, rng: random.Random) -> int:
        return math.ceil(self.draw(rng))


@dataclass(frozen=True, slots=True)
class ChatShape:
    """Chats that open with a pasted document, under one of a few system prompts. Lengths are in tokens.

    A mean prompt is about 10,000 tokens; in Mooncake's trace of production chat it is about 13,000.
    """

    block_size: ClassVar[int] = 64

    system_prompts: int = 4
    system_length: int = 1024
    first_message: LogNormal = LogNormal(6000, 0.8, 32000)
    later_message: LogNormal = LogNormal(100, 1.0, 4000)
    answer: LogNormal = LogNormal(100, 0.6, 400)
    think_seconds: LogNormal = LogNormal(1.5, 0.5, 10)
    # After each answer. It makes the number of turns geometric.
    chance_to_go_on: float = 0.75
    max_turns: int = 12
    # A session ends at the prompt that reaches this.
    max_context: int = 100_000

    def sessions(self, rng: random.Random, new_ids: Iterator[int]) -> Iterator[Session]:
        blocks = self.system_length // self.block_size
        system_prompts = [tuple(islice(new_ids, blocks)) for _ in range(self.system_prompts)]
        while True:
            yield Session(0.0, self._turns(rng.choice(system_prompts), rng, new_ids), self.system_length)

    def _turns(
        self, hash_ids: tuple[int, ...], rng: random.Random, new_ids: Iterator[int]
    ) -> tuple[Turn, ...]:
        turns: list[Turn] = []
        length = self.system_length
        message = self.first_message
        while not turns or self._goes_on(len(turns), length, rng):
            length += message.tokens(rng)
            hash_ids += tuple(islice(new_ids, math.ceil(length / self.block_size) - len(hash_ids)))
            answer = self.answer.tokens(rng)
            pause = self.think_seconds.draw(rng) if turns else 0.0
            turns.append(Turn(length, answer, hash_ids, pause))
            length += answer
            message = self.later_message
        return tuple(turns)

    def _goes_on(self, turns: int, length: int, rng: random.Random) -> bool:
        return turns < self.max_turns and length < self.max_context and rng.random() < self.chance_to_go_on


@dataclass(frozen=True, slots=True)
class AgentShape(ChatShape):
    """Agents under a few long system prompts. Each answers with a tool call, and is sent its result."""

    block_size: ClassVar[int] = 256

    system_prompts: int = 3
    system_length: int = 12288
    first_message: LogNormal = LogNormal(3000, 1.0, 24000)
    later_message: LogNormal = LogNormal(800, 1.2, 16000)
    answer: LogNormal = LogNormal(120, 0.8, 1000)
    think_seconds: LogNormal = LogNormal(0.7, 1.0, 20)
    chance_to_go_on: float = 0.95
    max_turns: int = 40


def chat_sessions(shape: ChatShape, sessions_per_second: float, duration: float, seed: int) -> Workload:
    """Sessions start as a Poisson process, from time 0."""
    rng = random.Random(seed)
    chats = shape.sessions(rng, count())
    sessions = []
    start = 0.0
    while start < duration:
        sessions.append(replace(next(chats), start=start))
        start += rng.expovariate(sessions_per_second)
    return Workload(tuple(sessions), shape.block_size)
