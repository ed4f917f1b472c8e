"""A few workers out of many, so that a decision need not weigh them all. No I/O."""

import random
from collections.abc import Sequence
from itertools import chain

from kvrouter.blocks import Prompt
from kvrouter.fleet.worker import Worker


def shortlist(prompt: Prompt, workers: Sequence[Worker], size: int) -> Sequence[Worker]:
    """Of more than `size` workers. Up to half have the most of the prompt; the rest are drawn at random."""
    state, start = workers[0].cache.state, random.randrange(len(workers))
    keys, most = prompt.keys(state.model, state.block_size), size // 2
    holders, depth, needed = list[Worker](), 0, keys[0] if keys else None
    # One lookup a worker: for the block that would put it among the best so far.
    for worker in chain(workers[start:], workers[:start]):
        if needed is None:
            break
        held, pending, modelled = worker.cache.credited
        if needed in held or (pending and needed in pending) or (modelled and needed in modelled):
            if (own := worker.cache.depth(keys, len(keys))) > depth:
                holders, depth = [], own
            if own:
                holders.append(worker)
                needed = (
                    keys[depth - 1] if len(holders) < most else keys[depth] if depth < len(keys) else None
                )
    return list(dict.fromkeys(holders + random.sample(workers, size - len(holders))))
