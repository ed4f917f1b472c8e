"""How much prefill a worker's running streams can bear before they miss their targets."""

from math import inf

from kvrouter import Worker

# Streams are held to these shares of their targets. The progress of an unstreamed answer is only estimated.
TPOT_MARGIN = 0.99
UNSEEN_MARGIN = 0.9
ITL_MARGIN = 0.85
# A young stream may borrow this share of the slack that it will earn before it is likely to end.
BORROWED_SHARE = 0.25
# A target is given up on if reading the weights takes this share of it, or its stream is this far behind.
HOPELESS_SHARE = 0.6
HOPELESS_SECONDS = 1.0


def hopeless_below(step: float, mixed_step: float) -> float:
    """No load is light enough for a time per token under this."""
    return (step - mixed_step) / HOPELESS_SHARE


class Streams:
    """A stream's slack is how far it is ahead of its TPOT target. Plain steps earn it; prefill spends it."""

    def __init__(self, worker: Worker, backlog: float, now: float) -> None:
        step = self._step = worker.step_seconds()
        self._mixed, self._backlog = worker.step_seconds(mixed=True), backlog
        self._doubt = 1 + min(worker.prediction_error, 0.5) / 2
        least = tightest = gap = inf
        floor, short = hopeless_below(step, self._mixed), worker.short_output_tokens
        for flight in worker.flights:
            request, first = flight.request, flight.first_token_at
            slo = request.slo
            if flight.leg == "prefill" if first is None else first - request.arrival > (slo.ttft or inf):
                continue  # it will not stream here, or it has missed its SLO already
            if (tpot := slo.tpot) and tpot > floor:
                tokens, pace = (
                    flight.generated_tokens,
                    tpot * (TPOT_MARGIN if request.streamed else UNSEEN_MARGIN),
                )
                # One that has not begun will have none when the backlog ends.
                slack = backlog if first is None else (tokens - 1) * pace - (now - first)
                if tokens < short:
                    slack += BORROWED_SHARE * (short - tokens) * (pace - step)
                if slack < -HOPELESS_SECONDS:
                    continue
                if slack < least:
                    least = slack
                if tpot < tightest:
                    tightest = tpot
            if slo.itl and step < ITL_MARGIN * slo.itl and slo.itl < gap:
                gap = slo.itl
        self._slack, self.tpot, self._itl = least, tightest * TPOT_MARGIN, gap * ITL_MARGIN

    def allowance(self, chunk: float) -> float:
        """The most prefill that their slack pays for, if the worker does `chunk` seconds of it in a step."""
        earned = self.tpot - self._mixed  # by a step, before its chunk is paid for
        if chunk <= earned or self._slack == inf:
            return inf
        # The step in progress ends first, and gives each stream a token too.
        spare = self._slack - self._backlog + self.tpot - self._step
        most = spare + earned
        if chunk < spare:
            most = max(most, chunk * (spare // (chunk - earned)))
        return most / self._doubt

    def longest_gap(self, chunk: float) -> float:
        """The most prefill at once that their ITL target allows."""
        return (self._itl - self._mixed) / self._doubt if chunk + self._mixed > self._itl else inf

    def seconds_to_earn(self, allowance: float) -> float:
        return allowance * self._doubt / max(self.tpot / self._step - 1, 0.01)
