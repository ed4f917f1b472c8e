from kvrouter import Policy


class SoonestFirstToken(Policy):
    def choose(self, request, workers):
        return min(workers, key=lambda worker: worker.backlog_seconds() + worker.prefill_seconds(request))
