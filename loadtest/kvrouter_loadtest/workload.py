"""Workloads as lengths, times and block ids, with no text: the form of a Mooncake trace."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache

from kvrouter.prompt.keys import TOKEN_BYTES, pack

# Ordinary tokens in any real vocabulary, and whole words in the emulator's.
WORD_IDS = range(1000, 1000 + 4096)
_FILLER_TOKENS = 1 << 16
_LABEL_TOKENS = 4


@dataclass(frozen=True, slots=True)
class Turn:
    input_length: int
    output_length: int
    # One for each block of the prompt, the last maybe partial. Equal ids mean an equal prefix.
    hash_ids: tuple[int, ...]
    # The pause between the last turn's answer and this request.
    think_seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class Session:
    """Each turn waits for the last one's answer. A trace without sessions has one of these a request."""

    start: float
    turns: tuple[Turn, ...]
    # Set for a chat, where a prompt is this system prompt, the earlier turns and answers, and a new message.
    system_length: int | None = None


@dataclass(frozen=True, slots=True)
class Workload:
    sessions: tuple[Session, ...]
    block_size: int = 512

    @property
    def requests(self) -> int:
        return sum(len(session.turns) for session in self.sessions)

    @property
    def rate(self) -> float:
        """Requests a second, over the span in which sessions start. Infinite if all start at once."""
        starts = [session.start for session in self.sessions]
        span = max(starts) - min(starts)
        return self.requests / span if span else math.inf

    def at_rate(self, rate: float) -> "Workload":
        """Sessions start closer together or further apart. The pauses within them stay."""
        scale = self.rate / rate
        return replace(
            self, sessions=tuple(replace(each, start=each.start * scale) for each in self.sessions)
        )

    def prompt(self, turn: Turn) -> bytes:
        """Packed token ids, the same for the same block ids."""
        tokens = b"".join([_block(hash_id, self.block_size) for hash_id in turn.hash_ids])
        return tokens[: turn.input_length * TOKEN_BYTES]


def filler(seed: int, length: int) -> bytes:
    """Packed word ids with no meaning."""
    pool = _filler_pool()
    start = seed * 7919 % _FILLER_TOKENS * TOKEN_BYTES
    end = start + length * TOKEN_BYTES
    return (pool * -(-end // len(pool)))[start:end]


def _block(hash_id: int, size: int) -> bytes:
    # The id is spelled out first, so that different blocks differ at once.
    label = pack([WORD_IDS.start + (hash_id >> shift & 4095) for shift in range(0, 12 * _LABEL_TOKENS, 12)])
    return (label + filler(hash_id, size))[: size * TOKEN_BYTES]


@cache
def _filler_pool() -> bytes:
    # Doubled, so that a slice seldom has to wrap.
    return pack(random.Random(0).choices(WORD_IDS, k=_FILLER_TOKENS)) * 2
