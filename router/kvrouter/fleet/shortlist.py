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
    """Those with the most on the GPU stay among them, since a load from a tier takes time too."""
    state = workers[0].cache.state
    keys = prompt.keys(state.model, state.block_size)
    if not keys:
        return []
    on_gpu, depth = _gpu_holders(keys, workers, most)
    in_tiers = _tier_holders(keys, workers, depth, most)
    places = max(most - len(on_gpu), most // 2, 1)
    return [*in_tiers[:places], *on_gpu][:most]


def _tier_holders(keys: Sequence[int], workers: Sequence[Worker], gpu_depth: int, most: int) -> list[Worker]:
    """Those with the most of the prompt in all their tiers, if that is more than any GPU has."""
    holders: list[Worker] = []
    best_depth = 0
    needed = gpu_depth  # the position of a block that it must have, so that most workers cost two lookups
    for worker in workers:
        cache = worker.cache
        if not (cache.offloads and cache.offload.holds_block(keys, needed) and cache.can_load):
            continue
        on_gpu = cache.depth(keys, len(keys))
        depth = on_gpu + sum(cache.offload.match(keys, on_gpu))
        if depth <= needed:
            continue
        if depth > best_depth:
            holders = []
            best_depth = depth
        holders.append(worker)
        needed = best_depth
        if len(holders) < most:
            needed -= 1  # there is room for a tie
    return holders


def _gpu_holders(keys: Sequence[int], workers: Sequence[Worker], most: int) -> tuple[list[Worker], int]:
    """Those with the most of the prompt, and how many blocks that is."""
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
    return holders, best_depth
