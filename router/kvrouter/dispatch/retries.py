"""What a failed attempt means for its worker, and whether the request may try again. No I/O."""

import logging
from dataclasses import dataclass, field

from kvrouter.dispatch.failures import (
    BUSY_STATUSES,
    RETRIED_STATUSES,
    ErrorReply,
    TransferFailed,
    WorkerFailed,
)
from kvrouter.fleet.ledger import Clock
from kvrouter.fleet.outlier_detection import MAX_CONSECUTIVE_FAILURES, OutlierDetection
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.http.errors import ConnectError, StaleConnection
from kvrouter.scheduling.queue import Plan
from kvrouter.vllm.ranks import REFUSAL

log = logging.getLogger("kvrouter.dispatch")

MAX_RETRIES = 2
# Error replies are retried out of a fund, to which each request adds a little.
MAX_FUND, FUND_PER_REQUEST = 50.0, 0.1
# An attempt that had run this long was lost with its worker. Its retry replaces load, and adds none.
LOST_WORK_SECONDS = 1.0


@dataclass(slots=True)
class Failures:
    """Those of one request."""

    count: int = 0
    excluded: tuple[Worker, ...] = ()
    suspects: dict[Worker, OutlierDetection] = field(default_factory=dict)
    transfer_failed: bool = False

    @property
    def may_harm(self) -> bool:
        """A worker failed with the request in hand, and was not merely busy or out of reach."""
        return bool(self.suspects) or self.transfer_failed

    def forgive_busy(self) -> None:
        """By the time that a stream breaks, workers that turned it away may have room."""
        self.excluded = tuple(worker for worker in self.excluded if worker in self.suspects)


class Retries:
    def __init__(self, registry: Registry, clock: Clock) -> None:
        self.made = self.denied = 0
        self._registry, self._clock = registry, clock
        self._fund = MAX_FUND

    def count_request(self) -> None:
        if self._fund < MAX_FUND:
            self._fund += FUND_PER_REQUEST

    def allow(self, failures: Failures, failure: WorkerFailed, plan: Plan) -> bool:
        """Take in a failure, and say whether another attempt may follow."""
        worker, status, now = failure.worker, failure.status, self._clock()
        leg = plan.answer if plan.answer and plan.answer.worker is worker else plan.prefill
        assert leg
        if worker.numbering and isinstance(failure.cause, ErrorReply) and REFUSAL.search(failure.cause.body):
            failures.count += 1
            return worker.numbering.refused(leg.flight.sent_at or now, now) and failures.count <= MAX_RETRIES
        if status is not None and status not in RETRIED_STATUSES:
            return False
        if isinstance(failure.cause, ConnectError):
            if worker.healthy:
                log.warning("%s is down: %s", worker.name, failure)
            self._registry.set_healthy(worker, False)
            failures.excluded += (worker,)
            return True  # nothing was sent
        log.log(logging.DEBUG if status else logging.WARNING, "%s failed a request: %s", worker.name, failure)
        source = plan.prefill.worker if plan.prefill and leg is plan.answer else None
        if source and (status == 500 or isinstance(failure.cause, TransferFailed) or not source.healthy):
            # Each may be sound, as when they run different versions. The retry needs no transfer.
            source.coordinates, failures.transfer_failed = {}, True
            if source.healthy:
                self._registry.bar(source, worker, now)
            failures.count += 1  # a decoder that the request has crashed answers 500 too
            return failures.count <= MAX_RETRIES
        if not isinstance(failure.cause, StaleConnection):
            failures.excluded += (worker,)
            self._registry.cool_down(worker, now)
            if status not in BUSY_STATUSES:
                failures.suspects[worker] = worker.outlier
        failures.count += 1
        if failures.count > MAX_RETRIES:
            return False
        lost = status is None or (
            status not in BUSY_STATUSES and now - leg.flight.sent_at > LOST_WORK_SECONDS
        )
        if not lost and self._fund < 1:
            self.denied += 1
            return False
        self._fund -= not lost
        return True

    def served(self, plan: Plan, failures: Failures | None) -> None:
        """A request that another worker has served was not itself at fault, so only now is one blamed."""
        assert plan.answer
        decoder, prefiller = plan.answer.worker, plan.prefill and plan.prefill.worker
        decoder.outlier.consecutive_failures = 0
        if prefiller:
            prefiller.outlier.consecutive_failures = 0
            decoder.sources.lift(prefiller)
        for worker, standing in failures.suspects.items() if failures else ():
            standing.consecutive_failures += worker not in (prefiller, decoder)
            if standing is worker.outlier and standing.consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
                self._registry.eject(worker, "it fails requests that other workers serve")
