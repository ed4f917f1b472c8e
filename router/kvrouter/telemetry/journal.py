"""How recent requests went, and why each went where it did. It holds no text of theirs."""

import logging
import time
from collections import deque

from msgspec import Struct

from kvrouter.dispatch.client import Client
from kvrouter.scheduling.contract import SLO, Decision, Refuse, Send
from kvrouter.scheduling.queue import QueuedRequest
from kvrouter.telemetry.explanation import Candidate, candidates

log = logging.getLogger("kvrouter.requests")

MAX_RECORDS = 1000
# Noting the candidates costs about as much as deciding, so under more load only some are noted.
EXPLAINED_PER_SECOND = 50


class Record(Struct, gc=False):
    id: str
    time: float  # of its end, since 1970
    path: str
    model: str
    tenant: str
    status: int
    worker: str
    prefiller: str
    prompt_tokens: int
    output_tokens: int
    wait_seconds: float | None
    ttft_seconds: float | None
    duration_seconds: float
    met_slo: bool | None  # None if it was the client's own doing
    candidates: list[Candidate] | None


class Journal:
    def __init__(self, logged: bool) -> None:
        self.records: deque[Record] = deque(maxlen=MAX_RECORDS)
        self._logged = logged
        self._candidates: dict[QueuedRequest, list[Candidate]] = {}  # of requests that are still open
        self._paid_until = 0.0

    def explain(self, queued: QueuedRequest, decision: Decision) -> None:
        now = queued.decided_at or 0.0
        if queued.journaled and self._paid_until < now + 1:
            self._paid_until = max(self._paid_until, now) + 1 / EXPLAINED_PER_SECOND
            worker = None if isinstance(decision, Refuse) else decision.worker
            self._candidates[queued] = candidates(
                queued, worker, decision.prefiller if isinstance(decision, Send) else None
            )

    def add(
        self, name: str, path: str, tenant: str, status: int, queued: QueuedRequest, client: Client
    ) -> Record:
        arrival, first, decided = queued.arrival, client.first_token_at, queued.decided_at
        duration = time.monotonic() - arrival
        offered = queued.journaled and (status in (200, 429) or status >= 500)
        record = Record(
            name,
            time.time(),
            path,
            queued.model,
            tenant,
            status,
            *client.served_by,
            queued.prompt_tokens,
            client.pace.tokens if client.pace else 0,
            decided and decided - arrival,
            first and first - arrival,
            duration,
            (status == 200 and _meets(queued.slo, client, arrival, duration)) if offered else None,
            self._candidates.pop(queued, None),
        )
        self.records.append(record)
        if self._logged:
            log.info("request", extra={"record": record})
        return record


def _meets(slo: SLO, client: Client, arrival: float, duration: float) -> bool:
    pace, first = client.pace, client.first_token_at
    if pace is None:
        return True
    gaps = max(pace.tokens - 1, 0)
    if first is None:  # not streamed, so only the sum of its targets can be checked
        return not slo.ttft or bool(gaps and not slo.tpot) or duration <= slo.ttft + (slo.tpot or 0) * gaps
    on_time = not slo.ttft or first - arrival <= slo.ttft
    return (
        on_time
        and (not (slo.tpot and gaps) or pace.last_at - first <= slo.tpot * gaps)
        and pace.long_gaps <= gaps / 100
    )
