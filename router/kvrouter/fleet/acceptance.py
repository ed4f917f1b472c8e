"""How many tokens a decode step gives an answer: one, or more under speculative decoding. No I/O.

A stream has one delta for each step, and its usage says how many tokens those held.
"""

from collections import deque
from math import sqrt
from statistics import median_low

RECENT_STREAMS = 32
# A shorter stream says too little.
MIN_STEPS = 3
# No drafter gains more, so a stream that shows more has a wrong usage or held its tokens back.
MAX_TOKENS_PER_STEP = 16
# A stream that is further from the median than this factor is not believed.
OUTLIER_FACTOR = 1.6
# In standard deviations. A stream whose tokens were overestimated would be paced past its target.
CAUTION = 2.0
# Of its expected tokens. A young stream has time to make up for an error, and caution slows prefills.
MAX_CAUTION_SHARE = 0.1


class Acceptance:
    def __init__(self) -> None:
        self.tokens_per_step = 1.0
        self.known = False
        self._deviation = 0.0  # of one step's tokens
        self._streams: deque[tuple[float, int]] = deque(maxlen=RECENT_STREAMS)  # tokens a step, and steps

    def observe(self, tokens: int, deltas: int) -> None:
        """Learn from a whole stream."""
        steps = deltas - 1  # the first delta has the prefill's one token
        if steps < MIN_STEPS:
            return
        length = _acceptance_length(tokens, steps)
        if length > MAX_TOKENS_PER_STEP:
            return
        self._streams.append((length, steps))
        self.known = True
        if length > 1 or self.tokens_per_step > 1:
            self._fit()

    def least_tokens(self, deltas: int) -> int:
        """A cautious estimate of what a stream has after so many deltas."""
        if self.tokens_per_step == 1 or deltas <= 1:
            return deltas
        steps = deltas - 1
        expected = 1 + steps * self.tokens_per_step
        caution = min(CAUTION * self._deviation * sqrt(steps), MAX_CAUTION_SHARE * expected)
        return max(round(expected - caution), deltas)

    def steps(self, tokens: int, deltas: int) -> float:
        """Those of a whole answer, after its first token. Its deltas tell, unless too few were seen."""
        expected = (tokens - 1.5) / self.tokens_per_step + 0.5  # the inverse of `_acceptance_length`
        if self.tokens_per_step > 1 and _is_near(deltas - 1, expected):
            return deltas - 1
        return max(expected, 0)

    def _fit(self) -> None:
        median = median_low([length for length, _ in self._streams])
        if median == 1:
            self.tokens_per_step = 1.0
            self._deviation = 0.0
            return
        believed = [(length, steps) for length, steps in self._streams if _is_near(length, median)]
        mean = sum(length * steps for length, steps in believed) / sum(steps for _, steps in believed)
        variance = sum(steps * (length - mean) ** 2 for length, steps in believed) / len(believed)
        self.tokens_per_step = mean
        self._deviation = sqrt(variance)


def _acceptance_length(tokens: int, steps: int) -> float:
    """The mean tokens of a stream's steps."""
    if tokens <= steps + 2:
        return 1.0  # besides the first token, there may be a stop token that had no delta
    # The answer ends partway through its last step, which so has half of the usual draft tokens.
    return (tokens - 1.5) / (steps - 0.5)


def _is_near(value: float, other: float) -> bool:
    return other / OUTLIER_FACTOR <= value <= other * OUTLIER_FACTOR
