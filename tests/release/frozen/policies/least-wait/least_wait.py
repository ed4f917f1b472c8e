from kvrouter import Policy


class LeastWait(Policy):
    """The worker where the first token would come soonest."""

    def __init__(self, prefill_weight: float = 1.0):
        self.prefill_weight = prefill_weight

    def choose(self, request, workers):
        def seconds(worker):
            return worker.backlog_seconds() + self.prefill_weight * worker.prefill_seconds(request)

        return min(workers, key=seconds)
