"""How much prefill a worker's running streams can bear before they miss their targets."""

from math import inf

from kvrouter import Worker

# Streams are held to this share of their targets.
TPOT_MARGIN = 0.97
ITL_MARGIN = 0.85
# A target is given up on if plain decode steps take this much of it, or a stream is this far behind.
HOPELESS_SHARE = 0.9
HOPELESS_SECONDS = 1.0
STALL_ERROR = 1.0


class Streams:
    """A stream's slack is how far it is ahead of its TPOT target. Plain steps earn it; prefill spends it."""

    def __init__(self, worker: Worker, backlog: float, now: float) -> None:
        self.step, self.mixed = worker.step_seconds(), worker.step_seconds(mixed=True)
        self._backlog, self._doubt = backlog, 1 + STALL_ERROR * min(worker.error, 0.5)
        least = tightest = gap = inf
        floor = self.step / HOPELESS_SHARE
        for flight in worker.flights:
            request, first = flight.request, flight.first_token_at
            slo = request.slo
            if flight.leg == "prefill" if first is None else first - request.arrival > (slo.ttft or inf):
                continue
            if (tpot := slo.tpot) and tpot > floor:
                # One that has not begun will have none when the backlog ends.
                slack = backlog if first is None else (flight.generated_tokens - 1) * tpot * TPOT_MARGIN - now + first
                if -HOPELESS_SECONDS < slack < least:
                    least = slack
                if tpot < tightest:
                    tightest = tpot
            if slo.itl and floor < slo.itl < gap:
                gap = slo.itl
        self._slack, self.tpot, self._itl = least, tightest * TPOT_MARGIN, gap * ITL_MARGIN

    def allowance(self, chunk: float) -> float:
        """The most prefill that their slack pays for, if the worker does `chunk` seconds of it in a step."""
        most, earned = inf, self.tpot - self.mixed
        if chunk > earned:
            # The step in progress ends first, and gives each stream a token too.
            spare = self._slack - self._backlog + self.tpot - self.step
            most = max(spare + earned, chunk * (spare // (chunk - earned))) if chunk < spare else spare + earned
        return most / self._doubt

    def longest_gap(self, chunk: float) -> float:
        """The most prefill that their ITL target allows at once."""
        return (self._itl - self.mixed) / self._doubt if chunk + self.mixed > self._itl else inf

    def seconds_to_earn(self, slack: float) -> float:
        return slack * self._doubt / max(self.tpot / self.step - 1, 0.01)
