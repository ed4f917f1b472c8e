"""The CPU and storage tiers of one worker, as its events show them. No I/O.

The engine stores, finds and evicts a chunk of blocks as a whole, by the hash of its last block. So does this:
a tier has one label for each chunk, and only the keys of last blocks are looked up.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import compress, count, filterfalse, takewhile
from math import gcd
from operator import length_hint

from msgspec import Struct

from kvrouter.blocks import TOKEN_BYTES, Prompt, chain, root_key
from kvrouter.index.tier_size import TierSize
from kvrouter.index.tiers import Tier
from kvrouter.vllm.kv_events import Medium, Removed, Stored

MAX_CHUNKS = 1 << 20  # of one tier
# Of the hashes that wait for a key, and of those whose key is kept after a removal: up to twice as many.
MAX_LOOSE_LABELS = 16_384
MAX_OWNERS = 4
MAX_RECENT_PROMPTS = 16
MAX_REMEMBERED_MATCHES = 256
# So many chunks of one prompt show how long a chunk is.
CHUNKS_TO_MEASURE = 4
# LMCache reports no removals. Its tier is taken to be this many times the GPU's cache.
ASSUMED_GPU_CACHES = 2
_NO_KEY = -1


class Chunking(Struct):
    """Redis stores it."""

    blocks: int = 1  # until it is known, this can only miss hits
    known: bool = False
    described: bool = False  # its events have tokens, so all of a chunk's keys are held

    @property
    def blocks_per_key(self) -> int:
        if self.described:
            return 1
        return self.blocks


class _Recent:
    """The last entries of a map. Half are dropped at once, since the front of a dict is slow to delete."""

    def __init__(self) -> None:
        self._new: dict[int, int] = {}
        self._old: dict[int, int] = {}

    def update(self, entries: Mapping[int, int]) -> None:
        self._new.update(entries)
        if len(self._new) > MAX_LOOSE_LABELS:
            self._old = self._new
            self._new = {}

    def get(self, label: int) -> int | None:
        return self._new.get(label, self._old.get(label))


class OffloadTiers:
    def __init__(self, tiers: Sequence[Tier], chunking: Chunking, block_size: int) -> None:
        self.chunking = chunking
        self.sizes = {Medium.CPU: TierSize(), Medium.STORAGE: TierSize()}
        self.sees_other_roots = False  # the GPU has reported a prompt with a salt or an adapter
        self._tiers = tiers
        self._block_size = block_size
        self._owners = [0]
        # A tier's event may come after the last other holder of a block has dropped it.
        self._departed = _Recent()
        # Or before the GPU's, when a chunk is promoted from a tier that reports nothing.
        self._unplaced: dict[tuple[Medium, int], set[int]] = {}
        self._recent_prompts: deque[tuple[Prompt, Sequence[int]]] = deque(maxlen=MAX_RECENT_PROMPTS)
        self._matches: dict[tuple[int, int], tuple[int, int]] = {}

    def held_blocks(self, medium: Medium) -> int:
        return len(self._tiers[medium].held) * self.chunking.blocks_per_key

    def size_blocks(self, medium: Medium) -> int | None:
        """None until it has had to evict."""
        return self.sizes[medium].chunks * self.chunking.blocks or None

    def retained_blocks(self, medium: Medium) -> int:
        """One that has never evicted has room to spare."""
        return self.size_blocks(medium) or 2 * self.held_blocks(medium)

    def holds_block(self, keys: Sequence[int], position: int) -> bool:
        chunk = self.chunking.blocks
        last = position - position % chunk + chunk - 1
        if last >= len(keys):
            return False
        _, cpu, storage = self._tiers
        return keys[last] in cpu.held or keys[last] in storage.held

    def match(self, keys: Sequence[int], start: int) -> tuple[int, int]:
        """How many blocks from `start` on the engine would load, from the CPU and from storage."""
        if not self.holds_block(keys, start):
            return 0, 0
        # A decision asks several times, and a long prompt takes thousands of lookups.
        question = (keys[-1], start)
        if question not in self._matches:
            if len(self._matches) >= MAX_REMEMBERED_MATCHES:
                self._matches.clear()
            self._matches[question] = self._walk(keys, start)
        return self._matches[question]

    def _walk(self, keys: Sequence[int], start: int) -> tuple[int, int]:
        """A tier's chain can have holes, so a binary search would not do."""
        _, cpu, storage = self._tiers
        chunk = self.chunking.blocks
        on_gpu = start % chunk  # of the first chunk
        ends = [*keys[start - on_gpu + chunk - 1 :: chunk], _NO_KEY]
        rest = iter(ends)
        not_in_cpu = filterfalse(cpu.held.__contains__, rest)
        in_storage = len(list(takewhile(storage.held.__contains__, not_in_cpu)))
        found = len(ends) - length_hint(rest) - 1
        blocks = found * chunk - on_gpu
        if blocks < chunk:
            return 0, 0  # the engine loads no less
        from_storage = min(in_storage * chunk, blocks)
        return blocks - from_storage, from_storage

    def note_dispatch(self, prompt: Prompt, keys: Sequence[int]) -> None:
        if not self.chunking.known:
            self._measure_chunks(keys)
        if not self.chunking.known and self._recent_prompts:
            self._measure_chunks(self._recent_prompts[-1][1])
        self._recent_prompts.append((prompt, keys))

    def _measure_chunks(self, keys: Sequence[int]) -> None:
        """A placeholder does not say how long its chunk is. The places of a prompt's chunks do."""
        ends: set[int] = set()
        for medium in self.sizes:
            is_held = map(self._tiers[medium].held.__contains__, keys)
            ends.update(compress(count(1), is_held))
        if len(ends) >= CHUNKS_TO_MEASURE:
            self._set_chunk(gcd(*ends))

    def _set_chunk(self, blocks: int) -> None:
        self.chunking.blocks = blocks
        self.chunking.known = True
        self._matches.clear()

    def key_of(self, label: int) -> int | None:
        for owner in self._owners:
            for tier in self._tiers:
                if (key := tier.labels.get(label ^ owner)) is not None:
                    return key
        return self._departed.get(label)

    def store(self, event: Stored, model: str, gpu_blocks: int) -> str:
        """Returns the outcome, as /status counts it."""
        if event.owner not in self._owners:
            if len(self._owners) >= MAX_OWNERS:
                return "ignored"
            self._owners.append(event.owner)
        if event.has_tokens:
            return self._store_described(event, model, gpu_blocks)
        return self._store_placeholders(event)

    def _store_placeholders(self, event: Stored) -> str:
        """Each hash names a chunk whose last block another event describes."""
        on_gpu = self._tiers[Medium.GPU].labels
        placed = {}
        for label in event.hashes:
            key = on_gpu.get(label) or self.key_of(label)
            if key is None:
                self._await_key(label, event)
            else:
                placed[label] = key
        if not placed:
            return "orphaned"
        self._hold(placed, event.medium, event.owner)
        return "stored"

    def _store_described(self, event: Stored, model: str, gpu_blocks: int) -> str:
        """The event is one chunk."""
        blocks, partial = divmod(len(event.tokens), self._block_size * TOKEN_BYTES)
        if partial or blocks < self.chunking.blocks:
            return "ignored"  # the tail of a prompt, which only that prompt can use
        if blocks > self.chunking.blocks or not self.chunking.known:
            self._set_chunk(blocks)
        self.chunking.described = True
        label = event.hashes[-1]
        is_lmcache = event.block_size > self._block_size  # it has one hash of its own for a chunk
        # The GPU's events know best: this one may lack the salt, and does not mention media.
        keys: Sequence[int] = self._keys_by_labels(event) or self._keys_by_tokens(event, model)
        if not keys and is_lmcache:
            keys = self._keys_by_prompts(event)
        if not keys:
            self._await_key(label, event)
            return "orphaned"
        tier = self._tiers[event.medium]
        if len(keys) > 1 and label ^ event.owner not in tier.labels:
            tier.anchor(label ^ event.owner, keys)  # earlier releases look up every block
        self._hold({label: keys[-1]}, event.medium, event.owner)
        if is_lmcache and not self.sizes[event.medium].chunks:
            tier.trim(ASSUMED_GPU_CACHES * gpu_blocks // blocks)
        return "stored"

    def _keys_by_labels(self, event: Stored) -> list[int]:
        if self.key_of(event.hashes[-1]) is None:
            return []
        return [key for label in event.hashes if (key := self.key_of(label)) is not None]

    def _keys_by_tokens(self, event: Stored, model: str) -> list[int]:
        if event.opaque_from is not None:
            return []
        if event.parent is None:
            keys = chain(root_key(model, event.adapter, event.salt), event.tokens, self._block_size)
            if keys[-1] in self._tiers[Medium.GPU].held or not self.sees_other_roots:
                return keys
        elif (parent := self.key_of(event.parent)) is not None:
            return chain(parent, event.tokens, self._block_size)
        return []

    def _keys_by_prompts(self, event: Stored) -> Sequence[int]:
        """LMCache names no salt, and no true parent for the first chunk that it adds to a known prefix."""
        chunk = self.chunking.blocks
        held = self._tiers[event.medium].held
        for prompt, keys in reversed(self._recent_prompts):
            ends = keys[chunk - 1 :: chunk]
            stored = len(list(takewhile(held.__contains__, ends)))
            is_next = prompt.tokens.startswith(event.tokens, stored * len(event.tokens))
            if is_next and ends[stored] in self._tiers[Medium.GPU].held:
                return keys[stored * chunk : (stored + 1) * chunk]
        return []

    def _await_key(self, label: int, event: Stored) -> None:
        waiting = self._unplaced.setdefault((event.medium, event.owner), set())
        if len(waiting) >= MAX_LOOSE_LABELS:
            waiting.clear()
        waiting.add(label)

    def place(self, hashes: Sequence[int]) -> None:
        """The GPU has just reported these."""
        on_gpu = self._tiers[Medium.GPU].labels
        for (medium, owner), waiting in self._unplaced.items():
            if labels := waiting.intersection(hashes):
                waiting -= labels
                self._hold({label: on_gpu[label] for label in labels}, medium, owner)

    def _hold(self, keys: Mapping[int, int], medium: Medium, owner: int) -> None:
        tier = self._tiers[medium]
        size = self.sizes[medium]
        tier.store(_owned(list(keys), owner), list(keys.values()), copies=False)
        size.observe(len(tier.labels))
        if len(tier.labels) > MAX_CHUNKS:
            size.is_cut = True
        tier.trim(MAX_CHUNKS)
        self._matches.clear()

    def note_removal(self, event: Removed) -> None:
        """Call before any tier, the GPU too, drops the blocks."""
        known = self._tiers[event.medium].labels
        pairs = zip(event.hashes, _owned(event.hashes, event.owner), strict=True)
        self._departed.update({label: known[owned] for label, owned in pairs if owned in known})

    def remove(self, event: Removed) -> None:
        tier = self._tiers[event.medium]
        if waiting := self._unplaced.get((event.medium, event.owner)):
            waiting.difference_update(event.hashes)
        before = len(tier.labels)
        tier.remove(_owned(event.hashes, event.owner))
        self.sizes[event.medium].count_eviction(before, before - len(tier.labels))
        self._matches.clear()


def _owned(labels: Sequence[int], owner: int) -> Sequence[int]:
    """Each owner of a medium has labels of its own, so a key is held until the last of them drops it."""
    if not owner:
        return labels
    return [label ^ owner for label in labels]
