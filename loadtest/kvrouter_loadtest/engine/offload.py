"""A CPU tier, as vLLM's OffloadingConnector keeps it: an LRU of prompts' blocks, written through."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass


@dataclass(slots=True)
class BlocksOffloaded:
    hashes: list[int]


@dataclass(slots=True)
class OffloadedRemoved:
    hashes: list[int]


class CpuTier:
    """A prompt's tail is always older than its head, so a block never outlives its parent."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.stored_blocks = 0  # ever
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def match(self, hashes: list[int], limit: int) -> int:
        """How many of the first `limit` blocks it has."""
        blocks = self._blocks
        return bisect_left(hashes, True, hi=limit, key=lambda block: block not in blocks)

    def store(self, hashes: list[int]) -> list[BlocksOffloaded | OffloadedRemoved]:
        """Make a prompt's blocks the most recent ones."""
        blocks = self._blocks
        hashes = hashes[: self.num_blocks]
        known = self.match(hashes, len(hashes))
        new = hashes[known:]
        self.stored_blocks += len(new)
        blocks.update(dict.fromkeys(reversed(new)))
        for block in reversed(hashes[:known]):
            blocks.move_to_end(block)
        events: list[BlocksOffloaded | OffloadedRemoved] = []
        excess = len(blocks) - self.num_blocks
        if excess > 0:
            events.append(OffloadedRemoved([blocks.popitem(last=False)[0] for _ in range(excess)]))
        if new:
            events.append(BlocksOffloaded(new))
        return events
