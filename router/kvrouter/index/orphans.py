"""Places events whose parent block is unknown, by the prompts just sent to that worker.

vLLM publishes only new blocks, so a router that joins a running fleet never hears of the hot prefixes.
But a new block that continues one of our own prompts shows that the worker holds all that precedes it.
"""

from collections import deque
from collections.abc import Container, Iterator, Sequence

from msgspec import Struct

from kvrouter.blocks import TOKEN_BYTES

MAX_PROMPTS = 256
MAX_BYTES = 16 << 20
KEEP_SECONDS = 120.0
# Fewer tokens than this are mostly the chat template's closing words, which every prompt shares.
MIN_OVERLAP_TOKENS = 8


class _Sent(Struct, gc=False):
    tokens: bytes
    keys: Sequence[int]
    expiry: float
    _block_digests: set[int] | None = None

    def positions(self, tokens: bytes, width: int) -> Iterator[int]:
        """The block boundaries from which this prompt agrees with `tokens` until one of them ends."""
        prompt = self.tokens
        first_block = tokens[:width]
        if self._may_have(first_block, width):
            start = prompt.find(first_block, width)
            while start >= 0:
                if start % width == 0 and tokens.startswith(prompt[start : start + len(tokens)]):
                    yield start // width
                next_boundary = start + width - start % width
                start = prompt.find(first_block, next_boundary)
        # The new block may also begin with the prompt's last tokens and go on with generated ones.
        blocks, rest = divmod(len(prompt), width)
        if rest >= MIN_OVERLAP_TOKENS * TOKEN_BYTES and tokens.startswith(prompt[-rest:]):
            yield blocks

    def _may_have(self, block: bytes, width: int) -> bool:
        """Other clients' requests make many orphans, and most of them continue no prompt of ours.

        With 32 prompts of 8k tokens, searching them all would add 400 µs: 17% of a new 8k-token prompt.
        """
        if self._block_digests is None:
            starts = range(width, len(self.tokens), width)
            self._block_digests = {hash(self.tokens[start : start + width]) for start in starts}
        return hash(block) in self._block_digests


class UnconfirmedPrompts:
    """Recent prompts of which events have not yet confirmed every block."""

    def __init__(self) -> None:
        self._prompts: deque[_Sent] = deque()
        self._bytes = 0

    def add(self, tokens: bytes, keys: Sequence[int], now: float) -> None:
        self._prompts.append(_Sent(tokens, keys, now + KEEP_SECONDS))
        self._bytes += len(tokens)

    def expire(self, now: float, held: Container[int]) -> None:
        prompts = self._prompts
        while prompts and (
            len(prompts) > MAX_PROMPTS
            or self._bytes > MAX_BYTES
            or prompts[0].expiry < now
            or prompts[0].keys[-1] in held
        ):
            self._bytes -= len(prompts.popleft().tokens)

    def prefix_of(self, tokens: bytes, block_size: int, held: Container[int]) -> Sequence[int] | None:
        """The keys of the blocks before these tokens, if one prefix fits better than any other."""
        found: Sequence[int] | None = None
        longest = 0
        for sent in self._prompts:
            if sent.keys[-1] in held:
                continue
            for blocks in sent.positions(tokens, block_size * TOKEN_BYTES):
                overlap = min(len(tokens), len(sent.tokens) - blocks * block_size * TOKEN_BYTES)
                if overlap > longest:
                    found = sent.keys[:blocks]
                    longest = overlap
                elif overlap == longest and found and found[-1] != sent.keys[blocks - 1]:
                    found = None  # two prefixes fit equally well
                if found is None and longest == len(tokens):
                    return None
        return found
