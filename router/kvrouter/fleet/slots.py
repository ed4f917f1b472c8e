"""Learns how many requests a worker runs at once, since vLLM does not report its max_num_seqs. No I/O."""

from kvrouter.vllm.metrics import Report


class Slots:
    """The limit is where `running` stops while others wait, though no prefill uses up the step's budget."""

    def __init__(self) -> None:
        self.limit: int | None = None
        self.full = False  # at the last report
        self._peak_running = 0

    def take_report(self, report: Report, own_requests: int, decoding: int) -> None:
        running = report.running
        waits_for_room = report.waiting > report.deferred
        full = waits_for_room and max(self._peak_running, 1) <= running <= decoding
        if running > self._peak_running:
            self._peak_running = running
            self.limit = None
        elif full and self.full:
            self.limit = running
        elif not report.waiting and own_requests > running == self.limit:
            self.limit = None
        self.full = full
