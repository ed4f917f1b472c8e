"""The default policy: a deadline scheduler for requests that have an SLO, least cost for the others."""

from collections.abc import Iterator, Sequence

from kvrouter import Claim, Decision, Policy, Request, Worker
from kvrouter_policies.goodput.deadlines import Deadlines
from kvrouter_policies.goodput.greedy import Greedy
from kvrouter_policies.goodput.job import has_target


class Goodput(Policy):
    """The default: by deadline if a request has an SLO, and else at the least cost."""

    def __init__(self) -> None:
        self._greedy = Greedy()
        self._deadlines = Deadlines()

    def schedule(self, waiting: Sequence[Request], now: float) -> Iterator[Decision]:
        queued = self._deadlines.queued
        new = []
        for request in waiting:
            if request in queued:
                continue
            if has_target(request.slo) or request.slo.priority < 0:
                new.append(request)
            else:
                yield self._greedy.place(request)
        if new or queued:
            yield from self._deadlines.schedule(new, set(waiting), now)

    def claims(self, worker: Worker) -> Iterator[Claim]:
        return self._deadlines.claims(worker)
