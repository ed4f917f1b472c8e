"""The record of one leg of a request on one worker."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from msgspec import Struct

from kvrouter.blocks import Prompt
from kvrouter.fleet.topology import Reach


class Leg(StrEnum):
    WHOLE = "whole"
    PREFILL = "prefill"
    DECODE = "decode"


class Snapshot(Struct, frozen=True, gc=False):
    """A worker's ledger at one moment. Two of them tell what the worker did in between."""

    time: float = 0.0
    # Totals of all its prefills so far.
    prefill_tokens: float = 0.0
    attention_pairs: float = 0.0
    hidden_steps: float = 0.0
    # Its load.
    context_tokens: int = 0
    sequences: int = 0


class Flight(Struct, eq=False, weakref=True):
    """It lasts from the decision until the leg's end."""

    request: Any  # for policies; the ledger never reads it
    leg: Leg
    prompt: Prompt
    prompt_tokens: int
    # What the worker lacks: to compute, or on a decode leg to fetch.
    new_tokens: float
    streamed: bool
    # Whether its timings may teach the latency model.
    timed: bool
    mirrored: bool = False  # it is another replica's
    shared: bool = False  # other replicas have been told of it
    reach: Reach = Reach.NODE  # of a decode leg's transfer
    contending_tokens: float = 0.0  # of other transfers on its link, when it began
    shared_tokens: int = 0  # of its prompt, in KV memory that others held already
    offloaded: tuple[int, int, int] = (
        0,
        0,
        0,
    )  # tokens that it loads from the CPU, storage and a peer's tier
    number: int = 0
    sent_at: float = 0.0
    first_token_at: float | None = None
    generated_tokens: int = 0
    deltas: int = 0  # the events of its stream that had output
    credited: Sequence[int] = ()
    alone: bool = False  # no other prefill was queued ahead of it
    timed_from: Snapshot = Snapshot()  # its first token, or until that is seen, its sending
    attention_pairs: float = 0.0
    unstreamed_answer: bool = False  # nothing will show until it is complete

    def __post_init__(self) -> None:
        self.attention_pairs = self.new_tokens * (self.prompt_tokens - self.new_tokens / 2)
        self.unstreamed_answer = not self.streamed and self.leg is not Leg.PREFILL
