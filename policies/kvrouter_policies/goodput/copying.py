"""When a prefix is copied from another worker, rather than computed again."""

from math import inf

from kvrouter import Request, Worker
from kvrouter_policies.goodput.costs import MAX_WEIGHED, compute_seconds

# Each call of a copy carries the whole prefix. It must save this many times its time, and so much more.
MIN_GAIN = 2.0
MIN_SAVED_SECONDS = 0.1


def best_source(request: Request) -> Worker | None:
    """The one that has the most of its prompt, if any has some that can be copied."""
    if not request.sources:
        return None
    weighed = request.shortlist(request.sources, MAX_WEIGHED)
    source = max(weighed, key=lambda worker: (worker.hit(request).total, -worker.in_flight))
    # Only known tokens can be copied. Of a hit that goes past an image, say, most might be left to compute.
    if 0 < source.hit(request).total <= request.warmable_tokens:
        return source
    return None


def seconds_with_copy(request: Request, worker: Worker, source: Worker | None) -> float:
    """Of the copy, and of the prefill that is left after it. Infinite if a copy does not pay."""
    if source is None or source not in request.sources:
        return inf
    copy = worker.copy_seconds(request, source)
    if copy == inf:
        return inf
    rest = compute_seconds(request, source)
    saved = worker.prefill_seconds(request) - rest
    if saved < MIN_GAIN * copy + MIN_SAVED_SECONDS:
        return inf
    return copy + rest
