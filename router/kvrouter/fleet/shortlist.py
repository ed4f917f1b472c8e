"""A few workers out of many, so that a decision need not weigh them all. No I/O."""

import random
from collections.abc import Sequence
from operator import attrgetter

from kvrouter.blocks import Prompt
from kvrouter.fleet.worker import Worker


def shortlist(prompt: Prompt, workers: Sequence[Worker], size: int) -> Sequence[Worker]:
    """Of more than `size` workers. Up to half have the most of the prompt, and one has the fewest requests.

    The rest are drawn at random, so that the requests of a burst do not all weigh the same few.
    """
    start = random.randrange(len(workers))
    rotated = [*workers[start:], *workers[:start]]  # or the first workers would win every tie
    chosen = _best_holders(prompt, rotated, size // 2)
    chosen.append(min(rotated, key=attrgetter("in_flight")))
    chosen += random.sample(workers, size - len(chosen))
    return list(dict.fromkeys(chosen))


def _best_holders(prompt: Prompt, workers: Sequence[Worker], most: int) -> list[Worker]:
    state = workers[0].cache.state
    keys = prompt.keys(state.model, state.block_size)
    if not keys:
        return []
    holders: list[Worker] = []
    best_depth = 0
    # Most workers cost one lookup: for the block that would put them among the best so far.
    needed = keys[0]
    for worker in workers:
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
