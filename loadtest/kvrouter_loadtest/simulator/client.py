"""What a simulated client asks of the router, besides its prompt."""

import math
import random
from dataclasses import dataclass, field

from kvrouter import SLO
from kvrouter.blocks import Prompt
from kvrouter.scheduling.request import QueuedRequest
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator.worker import MODEL

# As in both the openai and the anthropic client.
MAX_RETRIES = 2
FIRST_BACKOFF_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Client:
    slo: Slo = field(default_factory=Slo)
    priority: int = 0
    max_wait: float = SLO().max_wait
    streamed: bool = True
    plain: bool = True  # so its requests can be sliced and split
    max_tokens: int | None = None
    # The openai client gives up on a longer Retry-After. The anthropic client obeys any.
    max_retry_after: float = 120.0

    def retry_delay(self, retries: int, retry_after: float) -> float | None:
        """After so many retries and one more failure. None if it gives up."""
        if retries >= MAX_RETRIES or retry_after > self.max_retry_after:
            return None
        return retry_after or FIRST_BACKOFF_SECONDS * 2**retries * random.uniform(0.75, 1)

    def request(self, prompt: Prompt, now: float, session: int) -> QueuedRequest:
        targets = SLO(
            ttft=_finite(self.slo.ttft + self.slo.ttft_per_token * prompt.length),
            tpot=_finite(self.slo.tpot),
            itl=_finite(self.slo.itl),
            priority=self.priority,
            max_wait=self.max_wait,
        )
        return QueuedRequest(MODEL, prompt, now, targets, self.max_tokens, self.streamed, self.plain, session)


def _finite(target: float) -> float | None:
    return None if target == math.inf else target
