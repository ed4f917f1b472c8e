"""Learns how many requests a worker runs at once, since vLLM does not report its max_num_seqs. No I/O."""

from kvrouter.vllm.metrics import Report

# A limit that no report has confirmed for this long is forgotten.
MEMORY_SECONDS = 25.0


class Slots:
    """The limit is where `running` stops while others wait, though no prefill uses up the step's budget.

    A wait for memory looks the same, so a limit is only a guess, which any larger batch refutes.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.full = False  # at the last report
        self._running = 0  # at the last report
        self._confirmed_at = 0.0

    def take_report(self, report: Report, decoding: int, now: float) -> None:
        running = report.running
        full = report.waiting > report.deferred and 0 < running <= decoding
        if self.limit and (running > self.limit or now - self._confirmed_at > MEMORY_SECONDS):
            self.limit = None
        if full and self.full and running == self._running >= (self.limit or 0):
            self.limit = running
            self._confirmed_at = now
        self.full = full
        self._running = running
