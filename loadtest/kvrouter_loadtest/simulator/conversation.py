"""What became of one simulated conversation."""

from dataclasses import dataclass, field

from kvrouter_loadtest.reports.measures import Outcome
from kvrouter_loadtest.workloads.workload import Session

GAVE_UP = "its conversation gave up"


@dataclass(slots=True)
class Conversation:
    session: Session
    turns: list[Outcome] = field(default_factory=list)  # that were sent; a turn's wait counts its retries
    gave_up: bool = False  # at its last one
    ended_at: float = 0.0

    @property
    def seconds(self) -> float:
        """From its first try to its last token."""
        return self.ended_at - self.session.start

    @property
    def broken_off(self) -> bool:
        """It gave up after it had begun, so its work is lost."""
        return self.gave_up and len(self.turns) > 1

    def offered_at(self) -> list[float]:
        """When each of its turns would have come, had none waited for its first token."""
        times = []
        waited = 0.0
        for outcome in self.turns:
            times.append(outcome.arrival - waited)
            if outcome.served:
                waited += outcome.ttft
        for turn in self.session.turns[len(self.turns) :]:
            times.append(times[-1] + turn.think_seconds)
        return times
