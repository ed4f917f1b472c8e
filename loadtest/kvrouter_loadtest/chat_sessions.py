"""Generated chat traffic."""

import math
import random
from dataclasses import dataclass
from itertools import count, islice

from kvrouter_loadtest.workload import Session, Turn, Workload

_BLOCK_SIZE = 64


@dataclass(frozen=True, slots=True)
class LogNormal:
    median: float
    sigma: float
    cap: float

    def draw(self, rng: random.Random) -> float:
        return min(rng.lognormvariate(math.log(self.median), self.sigma), self.cap)


@dataclass(frozen=True, slots=True)
class ChatShape:
    """Chats that open with a pasted document, under one of a few system prompts. Lengths are in tokens.

    A mean prompt is about 10,000 tokens; in Mooncake's trace of production chat it is about 13,000.
    """

    system_prompts: int = 4
    system_length: int = 1024
    first_message: LogNormal = LogNormal(6000, 0.8, 32000)
    later_message: LogNormal = LogNormal(100, 1.0, 4000)
    answer: LogNormal = LogNormal(100, 0.6, 400)
    think_seconds: LogNormal = LogNormal(1.5, 0.5, 10)
    # After each answer. It makes the number of turns geometric.
    chance_to_go_on: float = 0.75
    max_turns: int = 12


def chat_sessions(shape: ChatShape, sessions_per_second: float, duration: float, seed: int) -> Workload:
    """Sessions start as a Poisson process, from time 0."""
    rng, new_ids = random.Random(seed), count()
    system_blocks = shape.system_length // _BLOCK_SIZE
    system_prompts = [tuple(islice(new_ids, system_blocks)) for _ in range(shape.system_prompts)]

    def session(start: float) -> Session:
        turns: list[Turn] = []
        hash_ids, length = rng.choice(system_prompts), shape.system_length
        while not turns or (len(turns) < shape.max_turns and rng.random() < shape.chance_to_go_on):
            length += math.ceil((shape.later_message if turns else shape.first_message).draw(rng))
            hash_ids += tuple(islice(new_ids, math.ceil(length / _BLOCK_SIZE) - len(hash_ids)))
            answer = math.ceil(shape.answer.draw(rng))
            turns.append(Turn(length, answer, hash_ids, shape.think_seconds.draw(rng) if turns else 0.0))
            length += answer
        return Session(start, tuple(turns), shape.system_length)

    sessions, start = [], 0.0
    while start < duration:
        sessions.append(session(start))
        start += rng.expovariate(sessions_per_second)
    return Workload(tuple(sessions), _BLOCK_SIZE)
