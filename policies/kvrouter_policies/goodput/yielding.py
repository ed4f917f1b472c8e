"""What a job must leave to the requests that may yet come, and go before it."""

from math import inf

from kvrouter import Worker
from kvrouter_policies.goodput.demand import Demand
from kvrouter_policies.goodput.gate import Yielding
from kvrouter_policies.goodput.job import Job
from kvrouter_policies.goodput.lane import Lane

# Of each worker's memory and slots, the share that is left to higher classes while they are about. What
# ending answers free within a share of their TTFT target counts toward it.
CLASS_RESERVE = 0.25
FREED_SHARE = 0.25


def yielding_of(job: Job, lane: Lane, demand: Demand, now: float) -> Yielding:
    request = job.request
    # The least priority with which a timely request goes before it.
    ahead = request.slo.priority + 1
    if _yields_to_own_class(job, lane.worker, now):
        ahead -= 1
    ttft = min(demand.recent_ttft(request.base_model, ahead), demand.configured_ttft(ahead))
    # Room is kept only for a higher class, which for a job with no target is also its own priority.
    higher = request.slo.priority
    if request.slo.has_target:
        higher += 1
    return Yielding(_reserve(lane, demand.recent_ttft(request.base_model, higher), now), ttft)


def _reserve(lane: Lane, ttft: float, now: float) -> float:
    if ttft == inf:
        return 0.0
    # Short answers make the mean, while long ones hold the memory. Their age tells of those.
    ages = [now - each.first_token_at for each in lane.worker.flights if each.first_token_at is not None]
    answer_seconds = max(lane.answer_seconds, 2 * sum(ages) / max(len(ages), 1))
    return max(CLASS_RESERVE - FREED_SHARE * ttft / answer_seconds, 0.0)


def _yields_to_own_class(job: Job, worker: Worker, now: float) -> bool:
    if not job.request.slo.has_target:
        return True
    if not job.late or job.starved or not job.request.generates:
        return False
    # What is late on arrival, on a worker with nothing else to do, need not be slowed down.
    return worker.in_flight > 0 or now > max(job.deadline, job.queued_at)
