"""A batch that is decoded in pieces leaves a mirror as it would whole."""

import random

import msgspec
import pytest

from kvrouter.index.cache import WorkerCache
from kvrouter.vllm import event_pieces as pieces
from kvrouter.vllm.kv_events import ARRAY_FIELDS, Unreadable, decode_batch


def random_events(rng):
    events, chains = [], []
    for _ in range(12):
        blocks = rng.choice([1, 3, 40, 300])
        hashes = [rng.choice([rng.getrandbits(64), rng.randbytes(32)]) for _ in range(blocks)]
        parent = rng.choice([None, *(chain["block_hashes"][-1] for chain in chains)])
        new = {
            "type": "BlockStored",
            "block_hashes": hashes,
            "parent_block_hash": parent,
            "token_ids": [rng.getrandbits(rng.choice([6, 8, 16, 18])) for _ in range(16 * blocks)],
            "block_size": 16,
            "medium": "GPU",
            "extra_keys": [rng.choice([None, ["salt"]]), *[None] * (blocks - 1)],
        }
        if rng.random() < 0.3:
            new["extra_keys"][rng.randrange(blocks)] = [["an image", 0]]
        chains.append(new)
        old = rng.choice(chains)
        events += [new, rng.choice([old, old | {"medium": "CPU", "token_ids": []}])]
    for old in rng.sample(chains, 6):
        events.append({"type": "BlockRemoved", "block_hashes": old["block_hashes"][::-1]})
    return events


def mirror(events):
    cache = WorkerCache()
    cache.describe("m", 16, 16 * 10_000, 1.0)
    for event in events:
        cache.apply(event)
    return [list(tier.snapshot()) for tier in cache.tiers], cache.state, cache.largest_store


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1000)
    monkeypatch.setattr(pieces, "PIECE_TOKENS", 256)
    monkeypatch.setattr(pieces, "PIECE_BLOCKS", 16)


@pytest.mark.parametrize("as_arrays", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_pieces_give_the_same_mirror(small_pieces, seed, as_arrays):
    events = random_events(random.Random(seed))
    if as_arrays:
        events = [[event.get(field) for field in ARRAY_FIELDS[event["type"]]] for event in events]
    payload = msgspec.msgpack.encode([7.5, events, 0])
    parts = list(pieces.batch_pieces(memoryview(payload)))
    assert pieces.batch_timestamp(memoryview(payload)) == 7.5
    assert max(sum(len(event.hashes) for event in part) for part in parts) < 120
    assert mirror(event for part in parts for event in part) == mirror(decode_batch(0, payload).events)


def test_a_damaged_batch_never_raises(small_pieces):
    rng = random.Random(0)
    payload = msgspec.msgpack.encode([7.5, random_events(rng)[:6], 0])
    for _ in range(100):
        at = rng.choice([rng.randrange(60), rng.randrange(len(payload) - 1)])
        list(pieces.batch_pieces(memoryview(payload[:at] + rng.randbytes(1) + payload[at + 1 :])))
        *_, last = pieces.batch_pieces(memoryview(payload[:at]))
        assert isinstance(last[0], Unreadable)
