from kvrouter import Policy


class Gentle(Policy):
    """The soonest first token, counting the streams that it stalls."""

    def __init__(self, stall_weight: float = 0.3):
        self.stall_weight = stall_weight

    def choose(self, request, workers):
        def seconds(worker):
            stalls = self.stall_weight * worker.decoding
            return worker.backlog_seconds() + worker.prefill_seconds(request) * (1 + stalls)

        return min(workers, key=seconds)
