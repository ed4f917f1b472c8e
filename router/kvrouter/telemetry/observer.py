"""Tells the metrics, the journal, the trace and the recording of each request."""

import asyncio
from typing import TYPE_CHECKING, cast

from kvrouter.blocks import Prompt
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.pace import Pace
from kvrouter.errors import InputError
from kvrouter.fleet.registry import Registry
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.queue import QueuedRequest
from kvrouter.telemetry.journal import Journal
from kvrouter.telemetry.recorder import Recorder, Tally
from kvrouter.telemetry.request_metrics import RequestMetrics

if TYPE_CHECKING:
    from kvrouter.telemetry.tracing import RequestTrace, Tracing


class Observer:
    def __init__(
        self, registry: Registry, logged: bool, record: str | None, traces_endpoint: str | None
    ) -> None:
        """Raises InputError."""
        self.metrics = RequestMetrics(registry)
        self.journal = Journal(logged)
        self._recorder = Recorder(record) if record else None
        self._tracing = _tracing(traces_endpoint) if traces_endpoint else None

    def begin(self, call: Call, client: Client) -> None:
        client.pace = Pace(self.metrics.of(call.queued.model).gaps.counts, call.queued.slo.itl)
        if self._recorder:
            client.tally = Tally()
        if self._tracing:
            call.trace = self._tracing.begin(call)

    def end(
        self,
        name: str,
        path: str,
        tenant: str,
        status: int,
        arrival: float,
        call: Call | None,
        client: Client,
    ) -> None:
        """`call` is None for a request that was refused unread."""
        queued = call.queued if call else QueuedRequest("", Prompt(), arrival, SLO())
        record = self.journal.add(name, path, tenant, status, queued, client)
        self.metrics.count(record)
        if self._recorder and isinstance(client.tally, Tally):
            self._recorder.record(path, queued, status, client.tally.tokens)
        if call and call.trace:
            cast("RequestTrace", call.trace).end(record)

    @property
    def unrecorded_requests(self) -> int:
        return self._recorder.lost_requests if self._recorder else 0

    def hand_over(self) -> None:
        """Let the router that replaces this one record, while this one drains."""
        if self._recorder:
            self._recorder.hand_over()

    async def close(self) -> None:
        for part in (self._recorder, self._tracing):
            if part:
                await asyncio.to_thread(part.close)


def _tracing(endpoint: str) -> "Tracing":
    try:
        from kvrouter.telemetry.tracing import Tracing
    except ImportError:
        remedy = 'run `pip install ".[otel]"` in the checkout'
        raise InputError(f"--otlp-traces-endpoint needs OpenTelemetry: {remedy}") from None
    return Tracing(endpoint)
