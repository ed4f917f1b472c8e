"""A few workers out of many, so that a decision need not weigh them all. No I/O."""

import random
from collections.abc import Sequence
from itertools import chain

from kvrouter.blocks import Prompt
from kvrouter.fleet.worker import Worker


def shortlist(prompt: Prompt, workers: Sequence[Worker], size: int) -> Sequence[Worker]:
    """Of more than `size` workers. Up to half have the most of the prompt; the rest are drawn at random."""
    holders = _best_holders(prompt, workers, size // 2)
    return list(dict.fromkeys(holders + random.sample(workers, size - len(holders))))


def _best_holders(prompt: Prompt, workers: Sequence[Worker], most: int) -> list[Worker]:
    start = random.randrange(len(workers))
    state = workers[0].cache.state
    keys = prompt.keys(state.model, state.block_size)
    if not keys:
        return []
    holders: list[Worker] = []
    best_depth = 0
    # Most workers cost one lookup: for the block that would put them among the best so far.
    needed = keys[0]
    for worker in chain(workers[start:], workers[:start]):
        held, pending, modelled = worker.cache.credited
        if not (needed in held or needed in pending or needed in modelled):
            continue
        depth = worker.cache.depth(keys, len(keys))
        if not depth:
            continue
        if depth > best_depth:
            holders = []
            best_depth = depth
        holders.append(worker)
        if len(holders) < most:
            needed = keys[best_depth - 1]
        elif best_depth < len(keys):
            needed = keys[best_depth]
        else:
            break
    return holders
