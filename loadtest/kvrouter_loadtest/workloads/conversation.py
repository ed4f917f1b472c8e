"""What became of a conversation, simulated or live."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from kvrouter_loadtest.reports.measures import Outcome, Spread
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

    def judge(self, outcome: Outcome) -> Outcome:
        """One that gave up has missed all its turns, those that were served too."""
        if self.gave_up and not outcome.error:
            return replace(outcome, error=GAVE_UP)
        return outcome

    def abandoned_turns(self) -> list[Outcome]:
        """Those that it never sent because it gave up."""
        if not self.gave_up:
            return []
        outcomes = []
        due = self.ended_at
        for turn in self.session.turns[len(self.turns) :]:
            due += turn.think_seconds
            outcomes.append(Outcome(due, prompt_tokens=turn.input_length, error=GAVE_UP))
        return outcomes

    def offered_at(self, grace: float = 0.0) -> list[float]:
        """When each of its turns would have come, had none waited over `grace` for its first token."""
        times = []
        waited = 0.0
        for outcome in self.turns:
            times.append(outcome.arrival - waited)
            if outcome.served:
                waited += max(outcome.ttft - grace, 0.0)
        for turn in self.session.turns[len(self.turns) :]:
            times.append(times[-1] + turn.think_seconds)
        return times


@dataclass(frozen=True, slots=True)
class ConversationSummary:
    offered: int
    never_began: int
    broken_off: int
    seconds: Spread  # of those that ran to their end, with all their waits and pauses

    @classmethod
    def of(cls, conversations: Collection[Conversation]) -> "ConversationSummary":
        seconds = [each.seconds for each in conversations if not each.gave_up]
        broken_off = sum(each.broken_off for each in conversations)
        never_began = len(conversations) - len(seconds) - broken_off
        return cls(len(conversations), never_began, broken_off, Spread.of(seconds))
