"""The sequences that gain one token a step."""

from array import array
from heapq import heappop, heappush

from kvrouter_loadtest.engine.sequence import Sequence


class DecodeBatch:
    """A step costs the same work whatever the batch size.

    A sequence is left alone until it fills a block or finishes. It is then *settled*: given the tokens of the
    steps since it was last looked at, with their times from a log that all share.
    """

    def __init__(self, block_size: int) -> None:
        # By admission number, oldest first.
        self.sequences: dict[int, Sequence] = {}
        self.context_tokens = 0
        self._block_size = block_size
        self._step = 0
        # No sequence goes unsettled for more steps than a block has tokens, which bounds both of these.
        self._step_ends = array("d")
        self._due: list[tuple[int, int]] = []

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.admission] = sequence
        self.context_tokens += sequence.computed
        sequence.settled_step = self._step
        self._set_due(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._settle(sequence)
        del self.sequences[sequence.admission]
        self.context_tokens -= sequence.computed

    def unsettled(self, sequence: Sequence) -> int:
        return self._step - sequence.settled_step

    @property
    def quiet_steps(self) -> int:
        """Steps until a sequence fills a block or finishes."""
        return self._due[0][0] - self._step

    def advance(self, step_ends: list[float]) -> list[Sequence]:
        """Record at most `quiet_steps` steps. Returns the sequences that filled a block or finished."""
        self._step += len(step_ends)
        self.context_tokens += len(step_ends) * len(self.sequences)
        self._step_ends.fromlist(step_ends)
        del self._step_ends[: -self._block_size]
        due = []
        while self._due and self._due[0][0] <= self._step:
            if sequence := self.sequences.get(heappop(self._due)[1]):
                self._settle(sequence)
                self._set_due(sequence)
                due.append(sequence)
        return due

    def _settle(self, sequence: Sequence) -> None:
        if steps := self.unsettled(sequence):
            sequence.token_times.extend(self._step_ends[-steps:])
            sequence.computed += steps
            sequence.settled_step = self._step

    def _set_due(self, sequence: Sequence) -> None:
        if left := sequence.output_length - len(sequence.token_times):
            room = self._block_size - sequence.computed % self._block_size
            heappush(self._due, (self._step + min(left, room), sequence.admission))
