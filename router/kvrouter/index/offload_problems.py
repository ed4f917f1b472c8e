"""What the index cannot see of a worker's offload tiers, and what mends it."""

from typing import NamedTuple

from kvrouter.index.cache import WorkerCache
from kvrouter.index.offload import MAX_CHUNKS
from kvrouter.vllm import advice
from kvrouter.vllm.kv_events import Medium
from kvrouter.vllm.metrics import Offloader, Report


class Problem(NamedTuple):
    text: str
    remedy: str = ""


def unseen_tier(cache: WorkerCache, report: Report) -> Problem | None:
    """One that its /metrics shows, and its events do not."""
    if report.offloader is None:
        return None
    text = "it offloads KV blocks, but reports none of them"
    if not cache.state.exact:
        return Problem(text, advice.PUBLISH_EVENTS)
    if not cache.offloads and report.offloader is Offloader.LMCACHE:
        return Problem(text, advice.PUBLISH_LMCACHE_EVENTS)
    if not cache.offloads:
        return Problem(text, advice.PUBLISH_OFFLOAD_EVENTS)
    if report.has_secondary_tier and not cache.tiers[Medium.STORAGE].held:
        return Problem("it has a secondary tier, but reports no block in storage", advice.PUBLISH_TIER_EVENTS)
    return None


def offload_problem(cache: WorkerCache, report: Report) -> Problem | None:
    # A tier's events trail the GPU's, and are of no use before the GPU has to evict.
    has_filled_gpu = cache.state.allocated >= cache.capacity
    if has_filled_gpu and (problem := unseen_tier(cache, report)):
        return problem
    if cache.offloads and not cache.can_load:
        return Problem("hits in its offload tiers are not predicted, since its model is a hybrid")
    for medium, size in cache.offload.sizes.items():
        if size.is_cut:
            return Problem(f"only the newest {MAX_CHUNKS:,} chunks of its {medium.name} tier are followed")
    return None
