"""When a lasting queue is worth one more prefill of its prefix, on a worker that has no queue.

No one request gains by paying for that prefill, but those that queue do so together.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from kvrouter import Worker
from kvrouter_policies.goodput.costs import PREFILL_HARM

# Times the prefill. Siblings that wait for their prefix have a queue that lasts once as long.
MIN_AGE = 1.5
# A queue that nobody has joined or waited in for this long has ended.
GAP_SECONDS = 10.0


@dataclass
class _Queue:
    since: float
    seen_at: float
    waited: float = 0.0  # seconds, summed over its requests


class Spill:
    def __init__(self) -> None:
        self._queues: WeakKeyDictionary[Worker, _Queue] = WeakKeyDictionary()

    def count_wait(self, worker: Worker, seconds: float, now: float) -> None:
        """No wait ends its queue."""
        if not seconds:
            self.reset(worker)
            return
        queue = self._queues.get(worker)
        if queue is None or now - queue.seen_at > GAP_SECONDS:
            queue = _Queue(now, now)
            self._queues[worker] = queue
        queue.seen_at = now
        queue.waited += seconds

    def is_worth(self, worker: Worker, prefill_seconds: float, now: float) -> bool:
        queue = self._queues.get(worker)
        if queue is None:
            return False
        has_lasted = now - queue.since > MIN_AGE * prefill_seconds
        return has_lasted and queue.waited > (1 + PREFILL_HARM) * prefill_seconds

    def reset(self, worker: Worker) -> None:
        self._queues.pop(worker, None)
