"""What failed attempts mean for their workers, and whether their request may try again. No I/O."""

import logging

from msgspec import Struct

from kvrouter.dispatch.failures import Fault, WorkerFailed
from kvrouter.fleet.ledger import Clock
from kvrouter.fleet.outlier_detection import MAX_CONSECUTIVE_FAILURES, OutlierDetection
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.scheduling.plans import Plan, Split, Whole

log = logging.getLogger("kvrouter.dispatch")

MAX_RETRIES = 2
MAX_BUDGET = 50.0
BUDGET_PER_REQUEST = 0.1
# An attempt that had run this long was lost with its worker.
LOST_WORK_SECONDS = 1.0


class RetryBudget:
    """Each request earns a part of a retry, so that retries cannot multiply an overload."""

    def __init__(self) -> None:
        self.denied = 0
        self._balance = MAX_BUDGET

    def deposit(self) -> None:
        if self._balance < MAX_BUDGET:
            self._balance += BUDGET_PER_REQUEST

    def try_spend(self) -> bool:
        if self._balance < 1:
            self.denied += 1
            return False
        self._balance -= 1
        return True


class FailedAttempts(Struct):
    """Those of one request."""

    excluded: tuple[Worker, ...]
    count: int = 0  # of those that a worker had in hand
    # Each with its state at the time, which a restart replaces.
    suspects: dict[Worker, OutlierDetection] = {}
    transfer_failed: bool = False

    @property
    def may_harm(self) -> bool:
        """The request may be what made a worker fail."""
        return bool(self.suspects) or self.transfer_failed

    def add(self, fault: Fault, worker: Worker) -> None:
        if fault not in (Fault.NOT_STORED_HERE, Fault.UNREACHABLE):
            self.count += 1
        if fault in (Fault.NOT_STORED_HERE, Fault.UNREACHABLE, Fault.BUSY, Fault.BROKEN):
            self.excluded += (worker,)
        if fault is Fault.BROKEN:
            self.suspects[worker] = worker.outlier
        if fault is Fault.TRANSFER:
            self.transfer_failed = True

    def forgive_busy(self) -> None:
        """By the time that a stream breaks, workers that turned it away may have room."""
        self.excluded = tuple(worker for worker in self.excluded if worker in self.suspects)


class Retries:
    """What all requests' drivers share."""

    def __init__(self, registry: Registry, clock: Clock) -> None:
        self.budget = RetryBudget()
        self.made = 0
        self._registry = registry
        self._clock = clock

    def record_failure(self, fault: Fault, failure: WorkerFailed, plan: Plan) -> None:
        """Keep other requests from the same fault."""
        worker = failure.worker
        now = self._clock()
        if fault is Fault.UNREACHABLE:
            if worker.healthy:
                log.warning("%s is down: %s", worker.name, failure)
            self._registry.set_healthy(worker, False)
            return
        level = logging.DEBUG if failure.status else logging.WARNING
        log.log(level, "%s failed a request: %s", worker.name, failure)
        if fault is Fault.WRONG_RANK and worker.data_parallel.numbering:
            worker.data_parallel.numbering.switch(_sent_at(plan, worker) or now, now)
        elif fault is Fault.TRANSFER and isinstance(plan, Split):
            prefiller = plan.prefill.worker
            prefiller.transfers.coordinates = {}
            if prefiller.healthy:
                self._registry.bar(prefiller, worker, now)
        elif fault in (Fault.BUSY, Fault.BROKEN):
            self._registry.cool_down(worker, now)

    def try_retry(self, fault: Fault, failure: WorkerFailed, plan: Plan, attempts: FailedAttempts) -> bool:
        """False if the request must give up. A retry that adds load is paid for from the budget."""
        if fault is Fault.BAD_REQUEST or attempts.count > MAX_RETRIES:
            return False
        if fault is Fault.WRONG_RANK:
            return bool(
                failure.worker.data_parallel.numbering and failure.worker.data_parallel.numbering.is_ambiguous
            )
        if fault is Fault.BUSY or (fault is Fault.BROKEN and not self._lost_work(failure, plan)):
            return self.budget.try_spend()
        return True

    def _lost_work(self, failure: WorkerFailed, plan: Plan) -> bool:
        """Its retry then replaces load, and adds none."""
        if failure.status is None:
            return True
        return self._clock() - _sent_at(plan, failure.worker) > LOST_WORK_SECONDS

    def record_success(self, plan: Whole | Split, attempts: FailedAttempts) -> None:
        """A request that another worker has served was not itself at fault, so only now is one blamed."""
        serving = [plan.answer.worker]
        if isinstance(plan, Split):
            serving.append(plan.prefill.worker)
            plan.answer.worker.transfers.sources.lift(plan.prefill.worker)
        for worker in serving:
            worker.outlier.consecutive_failures = 0
        for worker, outlier in attempts.suspects.items():
            if worker not in serving:
                outlier.consecutive_failures += 1
            if outlier is worker.outlier and outlier.consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
                self._registry.eject(worker, "it fails requests that other workers serve")


def _sent_at(plan: Plan, worker: Worker) -> float:
    return next(leg.flight.sent_at for leg in (plan.answer, plan.prefill) if leg and leg.worker is worker)
