"""The deciding core on a clock that the test moves."""

from kvrouter import SLO
from kvrouter.fleet.entry import Entry, Role
from kvrouter.fleet.flight import Leg
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.plugins import load_policy
from kvrouter.scheduling.queue import Scheduler
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.testing import _StrictScheduler
from tests.support.stage import prompt_of


class Core:
    """A policy's error is raised, unless the test is of the `fallback` that would hide it."""

    def __init__(self, *roles, policy="goodput", always_split=False, nodes="", fallback=False):
        self.now = 0.0
        self.workers = [
            Worker(Entry(f"w{number}", Role(role), node=nodes[number : number + 1]), self.clock)
            for number, role in enumerate(roles)
        ]
        self.registry = Registry(self.workers)
        for worker in self.workers:
            self.registry.set_models(worker, [{"id": "m"}])
            self.registry.set_healthy(worker, True)
        policy = load_policy(policy) if isinstance(policy, str) else policy
        scheduler_class = Scheduler if fallback else _StrictScheduler
        self.scheduler = scheduler_class(policy, self.registry, self.clock, always_split=always_split)
        self.outcomes = []

    def clock(self):
        return self.now

    def submit(self, tokens, *, only=None, slo=None, **fields):
        fields = {"streamed": True, "plain": True, **fields}
        queued = QueuedRequest("m", prompt_of(tokens), self.now, slo or SLO(), **fields)
        queued.excluded = tuple(w for n, w in enumerate(self.workers) if only not in (None, n))
        self.scheduler.submit(queued, self.outcomes.append)
        return queued

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.run()

    def place(self, tokens, **options):
        """The numbers of the chosen workers, prefiller first."""
        plan = self.submit(tokens, **options).plan
        return [self.workers.index(leg.worker) for leg in (plan.prefill, plan.answer) if leg]

    def decoding(self, tokens, only, **options):
        """A stream past its first token, from which nothing is learned."""
        queued = self.submit(tokens, only=only, **options)
        queued.plan.answer.flight.timed = False
        self.scheduler.progress(queued.plan.answer, 1)
        return queued

    def cache(self, tokens, only):
        worker = self.workers[only]
        worker.close(worker.open(None, prompt_of(tokens), Leg.WHOLE, streamed=True, timed=False), True)
