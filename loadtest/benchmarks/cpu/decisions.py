"""The time of one routing decision, by the size of the fleet and of the queue."""

import random
import time
from statistics import mean, median

from benchmarks.cpu.canned import BLOCK_SIZE, BLOCKS
from kvrouter import SLO
from kvrouter.blocks import TOKEN_BYTES, Prompt, chain
from kvrouter.fleet.entry import Entry
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.queue import Scheduler
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.vllm.kv_events import Stored
from kvrouter_loadtest.reports.parts import Table
from kvrouter_policies.goodput import Goodput

ARRIVALS = 600
GAP_SECONDS = 0.01
# Where each part of a prompt ends, in tokens.
SYSTEM = 1024
HISTORY = 7680
PROMPT = 8192
TARGETS = SLO(ttft=3, tpot=0.05)


class _Core:
    """Every worker has the system prompt and ten running requests. Half of the arrivals are follow-ups."""

    def __init__(self, workers: int) -> None:
        self._now = 0.0
        self._rng = random.Random(0)
        self._system = self._tokens(SYSTEM)
        self._workers = [Worker(Entry(str(n)), lambda: self._now) for n in range(workers)]
        registry = Registry(self._workers)
        for worker in self._workers:
            registry.set_models(worker, [{"id": "m"}])
            registry.set_healthy(worker, True)
            worker.cache.describe("m", BLOCK_SIZE, BLOCKS * BLOCK_SIZE, None)
            self._cache(worker, self._system + self._tokens(HISTORY))
        self._scheduler = Scheduler(Goodput(), registry, lambda: self._now, always_split=False)
        for _ in range(10 * workers):
            self._arrive(self._tokens(BLOCK_SIZE), SLO())

    def _tokens(self, count: int) -> bytes:
        return self._rng.randbytes(count * TOKEN_BYTES)

    def _cache(self, worker: Worker, tokens: bytes) -> None:
        worker.cache.apply(Stored(chain(0, tokens, BLOCK_SIZE), None, tokens, BLOCK_SIZE))

    def _arrive(self, tokens: bytes, slo: SLO) -> tuple[QueuedRequest, float]:
        queued = QueuedRequest(
            "m", Prompt(tokens, len(tokens) // TOKEN_BYTES), self._now, slo, streamed=True, plain=True
        )
        # Hashing takes as long in any fleet, and would flatter the ratios.
        queued.prompt.keys("m", BLOCK_SIZE)
        began = time.perf_counter()
        self._scheduler.submit(queued, lambda outcome: None)
        seconds = time.perf_counter() - began
        if queued.plan and queued.plan.answer:
            queued.plan.answer.flight.timed = False
            self._scheduler.progress(queued.plan.answer, 1)
        return queued, seconds

    def fill_the_queue(self, waiting: int) -> None:
        while len(self._scheduler.waiting) < waiting:
            self._now += 1e-4
            self._arrive(self._system + self._tokens(PROMPT - SYSTEM), SLO(ttft=600, tpot=0.05))

    def time(self, slo: SLO) -> list[float]:
        times = []
        for number in range(ARRIVALS):
            self._now += GAP_SECONDS
            history = self._system + self._tokens(HISTORY - SYSTEM)
            if number % 2:
                self._cache(self._rng.choice(self._workers), history)
            queued, seconds = self._arrive(history + self._tokens(PROMPT - HISTORY), slo)
            self._scheduler.end(queued)
            times.append(seconds)
        return times


def decisions() -> Table:
    rows = []
    for slo, name, cases in (
        (SLO(), "No SLO", ((8, 0), (64, 0), (512, 0))),
        (TARGETS, "An SLO", ((8, 0), (64, 0), (512, 0), (8, 100), (8, 9000))),
    ):
        base = 0.0
        for workers, waiting in cases:
            core = _Core(workers)
            core.fill_the_queue(waiting)
            times = core.time(slo)
            base = base or mean(times)
            figures = f"{median(times) * 1e6:,.0f}", f"{mean(times) * 1e6:,.0f}", f"{mean(times) / base:.1f}"
            rows.append([name, str(workers), f"{waiting:,}", *figures])
    headings = ["Request", "Workers", "Waiting", "Median, µs", "Mean, µs", "Times the first mean"]
    return Table(headings, rows, "One decision for an 8k-token prompt")
