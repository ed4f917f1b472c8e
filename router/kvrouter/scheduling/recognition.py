"""Finds the earlier turn that a prompt continues, by block keys alone. No I/O.

A prompt continues a conversation if it holds that conversation's latest prompt, or more than its first one.
To share only a part of a first prompt, such as the system prompt, is not enough.
"""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container
from enum import Enum, auto

from msgspec import Struct

from kvrouter.blocks import TOKEN_BYTES, Prompt, chain, root_key

# Prompts are compared in blocks of the first size, and where an earlier one may have ended, of the second.
BLOCK_TOKENS = 256
END_BLOCK_TOKENS = 8
# A template may end a prompt with a few that it leaves out of later ones, such as an opening think tag.
GENERATION_PROMPT_TOKENS = 4
# Some agents end each prompt with a reminder of up to so many, which they leave out of the next.
MAX_REPLACED_TOKENS = 1024


class Turn(Struct, array_like=True, eq=False, gc=False):
    """A conversation's latest prompt. Replicas send it to one another."""

    keys: list[int]
    end_key: int  # of all but the prompt's last few tokens; it names the turn
    tokens: int
    opening_tokens: int  # of the conversation's first prompt
    shared_blocks: int  # leading ones that other conversations have too

    def __post_init__(self) -> None:
        if not 0 <= self.shared_blocks <= len(self.keys) <= self.tokens / BLOCK_TOKENS:
            raise ValueError("a turn's sizes contradict one another")


class Relation(Enum):
    NEW = auto()
    CONTINUATION = auto()
    # It parts from the first prompt of one idle conversation, where no other has. That agent may have changed
    # its prompt's end or compacted its context, or this is the second user of a system prompt.
    UNSURE = auto()


class Match(Struct):
    turn: Turn  # the prompt's own
    relation: Relation = Relation.NEW
    earlier: Turn | None = None  # that it shares the most with
    known_tokens: int = 0  # that it shares with that one
    follows: bool = False  # it takes that one's place, rather than branch off
    version: int = 0  # of the turns that it was matched with


class KnownTurns:
    def __init__(self) -> None:
        self.blocks = 0  # of all turns
        self.version = 0  # it grows with each turn that is added
        self.by_end: OrderedDict[int, Turn] = OrderedDict()  # oldest first
        # The latest turn that has each key. Only a branch that is dropped can leave a hole in a chain.
        self._by_key: dict[int, Turn] = {}

    def add(self, turn: Turn) -> None:
        self.by_end[turn.end_key] = turn
        self._by_key.update(dict.fromkeys(turn.keys, turn))
        self.blocks += len(turn.keys)
        self.version += 1

    def remove(self, turn: Turn) -> None:
        del self.by_end[turn.end_key]
        by_key = self._by_key
        for key in turn.keys:
            if by_key.get(key) is turn:
                del by_key[key]
        self.blocks -= len(turn.keys)

    def match(self, model: str, prompt: Prompt, running: Container[Turn]) -> Match:
        match = self._match(model, prompt, running)
        match.version = self.version
        return match

    def _match(self, model: str, prompt: Prompt, running: Container[Turn]) -> Match:
        turn = _first_turn(model, prompt)
        depth = bisect_left(turn.keys, True, key=lambda key: key not in self._by_key)
        for key in reversed(_end_keys(model, prompt, depth, prompt.length)):
            if earlier := self.by_end.get(key):
                return _whole_match(turn, earlier)
        if not depth:
            return Match(turn)
        earlier = self._by_key[turn.keys[depth - 1]]
        return _partial_match(turn, earlier, depth, is_idle=earlier not in running)


def _whole_match(turn: Turn, earlier: Turn) -> Match:
    """It holds all of the earlier prompt."""
    _inherit(turn, earlier)
    relation = Relation.CONTINUATION
    if turn.tokens < earlier.opening_tokens + 2 * END_BLOCK_TOKENS:
        relation = Relation.UNSURE  # it is too short to hold an answer: the same first prompt again
    return Match(turn, relation, earlier, min(earlier.tokens, turn.tokens), follows=True)


def _partial_match(turn: Turn, earlier: Turn, depth: int, *, is_idle: bool) -> Match:
    known = depth * BLOCK_TOKENS
    if depth > earlier.shared_blocks and known > earlier.opening_tokens:
        _inherit(turn, earlier)
        return Match(turn, Relation.CONTINUATION, earlier, known, follows=is_idle)
    if depth <= earlier.shared_blocks or not is_idle:
        turn.shared_blocks = depth
        return Match(turn, Relation.NEW, earlier, known)
    has_new_end = known + MAX_REPLACED_TOKENS >= earlier.tokens and turn.tokens > earlier.tokens
    if has_new_end:
        _inherit(turn, earlier)
    else:
        turn.shared_blocks = depth
    return Match(turn, Relation.UNSURE, earlier, known, follows=has_new_end)


def _inherit(turn: Turn, earlier: Turn) -> None:
    turn.opening_tokens = earlier.opening_tokens
    turn.shared_blocks = min(earlier.shared_blocks, len(turn.keys))


def _first_turn(model: str, prompt: Prompt) -> Turn:
    """As if it began a conversation."""
    end = prompt.length - GENERATION_PROMPT_TOKENS
    keys = prompt.keys(model, BLOCK_TOKENS)[: end // BLOCK_TOKENS]
    end_key = _end_keys(model, prompt, len(keys), end)[-1]
    return Turn(keys, end_key, prompt.length, prompt.length, 0)


def _end_keys(model: str, prompt: Prompt, depth: int, length: int) -> list[int]:
    """Of the places after `depth` blocks, within the next, at which a prefix of up to `length` can end."""
    if depth:
        parent = prompt.keys(model, BLOCK_TOKENS)[depth - 1]
    else:
        parent = root_key(model, prompt.adapter, prompt.salt)
    start = depth * BLOCK_TOKENS
    end = min(start + BLOCK_TOKENS - 1, length)
    return [parent, *chain(parent, prompt.tokens[start * TOKEN_BYTES : end * TOKEN_BYTES], END_BLOCK_TOKENS)]
