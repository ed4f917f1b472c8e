"""Finds workers and streams that hang, from the traffic and the workers' counters. It sends nothing."""

import asyncio
import math
import time
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.http.upstream import Pool

# Nothing moves during one step, so a worker gets this many times its next prefill on top of the limit.
PREFILL_ALLOWANCE = 4
# So few requests that an idle engine has not seen may be fetching their media, and get this times the limit.
MAX_UNSEEN = 2
UNSEEN_ALLOWANCE = 4


class Watchdog:
    def __init__(
        self, pools: Mapping[Worker, Pool], registry: Registry, stall_seconds: float, idle_seconds: float
    ) -> None:
        self._pools = pools
        self._registry = registry
        self._stall_seconds = stall_seconds
        self._idle_seconds = idle_seconds
        self._last_moved: WeakKeyDictionary[Worker, tuple[object, float]] = WeakKeyDictionary()
        self._last_generated: WeakKeyDictionary[Worker, tuple[int | None, float]] = WeakKeyDictionary()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(1.0, self._stall_seconds / 4, self._idle_seconds / 4))
            now = time.monotonic()
            for worker, pool in list(self._pools.items()):
                self._check(worker, pool, now)

    def _check(self, worker: Worker, pool: Pool, now: float) -> None:
        hung = self._track_progress(worker, pool, now) > self._stall_limit(worker)
        if hung and worker.healthy:
            hung = self._registry.eject(worker, "it has requests but makes no progress")
        if hung:
            pool.fail_unanswered()
        unexplained = self._track_generation(worker, pool, now)
        for connection in list(pool.connections):
            if hung or min(connection.silent_seconds(now), unexplained) > self._idle_seconds:
                connection.fail()

    def _track_generation(self, worker: Worker, pool: Pool, now: float) -> float:
        """Returns the seconds since its counters last showed that it may be generating for all its streams.

        Hidden reasoning and a buffered tool call send no event for minutes.
        """
        report = worker.report
        processed, since = self._last_generated.get(worker, (report.processed, -math.inf))
        if report.processed != processed:
            streams = sum(connection.in_mid_reply for connection in pool.connections)
            has_lost_one = 0 < report.running + report.waiting < streams
            if not has_lost_one:
                since = now
        self._last_generated[worker] = (report.processed, since)
        return now - since

    def _track_progress(self, worker: Worker, pool: Pool, now: float) -> float:
        """Returns for how many seconds it has stood still while an answer was awaited."""
        report = worker.report
        progress = (report.processed, report.kv_usage, worker.outlier.outputs)
        before, since = self._last_moved.get(worker, (None, now))
        # Without its counters, only an answer that is streamed can be seen to stand still.
        visible = report.processed is not None or any(flight.streamed for flight in worker.ledger.flights)
        if progress == before and visible and any(connection.awaited for connection in pool.connections):
            return now - since
        self._last_moved[worker] = (progress, now)
        return 0.0

    def _stall_limit(self, worker: Worker) -> float:
        limit = self._stall_seconds
        engine_is_idle = not (worker.report.running or worker.report.waiting)
        if engine_is_idle and worker.ledger.own_requests <= MAX_UNSEEN:
            limit *= UNSEEN_ALLOWANCE
        return limit + PREFILL_ALLOWANCE * worker.ledger.prefills.head_seconds()
