"""Takes a request through scheduling and out to its workers, and again if one of them fails."""

import asyncio
import logging
import time
from collections import Counter
from functools import partial

from kvrouter.blocks import Prompt
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import ErrorReply, NotResumable, NoWorker, Refused, WorkerFailed
from kvrouter.dispatch.legs import Legs
from kvrouter.dispatch.resume import Resumer
from kvrouter.dispatch.retries import Failures, Retries
from kvrouter.protocols.body import Body, BodyError
from kvrouter.scheduling.contract import SLO, Refuse
from kvrouter.scheduling.queue import TICK_SECONDS, Outcome, Plan, QueuedRequest, Scheduler

log = logging.getLogger("kvrouter.dispatch")

# In seconds. With its jitter, the longest is still one that the openai client obeys.
MIN_EXPECTED_WAIT = 1.0
MAX_EXPECTED_WAIT = 30.0


class Dispatcher:
    def __init__(self, scheduler: Scheduler, legs: Legs, retries: Retries, resumer: Resumer) -> None:
        self.retries = retries
        self.broken_streams: Counter[str] = Counter(resumed=0, unresumable=0)
        self._scheduler, self._legs, self._resumer = scheduler, legs, resumer
        self._tick_timer: asyncio.TimerHandle | None = None

    async def serve(self, first: Call, client: Client) -> None:
        """Raises Refused, NoWorker, WorkerFailed or NotResumable. Cancelling it aborts the workers' part."""
        self.retries.count_request()
        call, retrying = first, False
        failures: Failures | None = None
        failure: WorkerFailed | None = None
        try:
            while isinstance(plan := await self._decide(call), Plan):
                if call.trace:
                    call.trace.leave()
                self.retries.made += retrying
                retrying = False
                try:
                    await (
                        self._legs.answer(call, plan, client) if plan.answer else self._legs.warm(call, plan)
                    )
                except WorkerFailed as error:
                    failures = failures or Failures(excluded=call.queued.excluded)
                    if call.seeks and error.status == 404:
                        failure = failure or error  # the one that failed otherwise may be the one that has it
                        failures.excluded += (error.worker,)
                    else:
                        failure, retrying = error, True
                        allowed = self.retries.allow(failures, error, plan)
                        client.may_harm = failures.may_harm
                        if not allowed:
                            break
                else:
                    if plan.answer:
                        if completed := client.status == 200:
                            self.retries.served(plan, failures)
                        self._scheduler.release(call.queued, completed)
                        return
                self._scheduler.release(call.queued)
                if retrying and client.status:
                    assert failure and failures
                    if client.transcript is None:
                        break
                    if client.first_token_at is not None:
                        if (rest := await self._resume(first, client, failure, failures)) is None:
                            return
                        call = rest
                        call.trace = first.trace
                        call.tenant = first.tenant
                if failures:
                    call.queued.excluded, call.queued.unsplit = failures.excluded, failures.transfer_failed
        finally:
            self._scheduler.release(call.queued)
        if isinstance(plan, Refuse):
            if plan.retry_after is None:
                raise Refused(self._expected_wait(call.queued), estimated=True)
            raise Refused(plan.retry_after, estimated=False)
        _give_up(client, failure)

    def _expected_wait(self, queued: QueuedRequest) -> float:
        """Until its workers would have prefilled all that waits now, if that were of the usual size."""
        workers = queued.workers or queued.prefillers
        latency = workers[0].ledger.latency
        waiting_seconds = len(self._scheduler.waiting) * latency.prefill(latency.model.mean_prefill_tokens, 0)
        seconds = workers[0].backlog_seconds() + waiting_seconds / len(workers)
        return min(max(seconds, MIN_EXPECTED_WAIT), MAX_EXPECTED_WAIT)

    async def _resume(
        self, first: Call, client: Client, failure: WorkerFailed, failures: Failures
    ) -> Call | None:
        """None if the stream has been ended."""
        assert client.transcript
        failures.forgive_busy()
        fetch = partial(self._fetch, first, failures)
        try:
            rest = await self._resumer.rest_of(first, client.transcript.read(), fetch, time.monotonic())
        except NotResumable as why:
            self.broken_streams["unresumable"] += 1
            log.info("A stream of %s cannot be resumed: %s", failure.worker.name, why)
            if not (isinstance(failure.cause, ErrorReply) and (rest := failure.cause.events)):
                raise
            client.failed = True
        else:
            self.broken_streams["resumed"] += 1
        if isinstance(rest, Call):
            return rest
        client.end_stream(rest)
        return None

    async def _fetch(self, first: Call, failures: Failures, target: bytes, data: bytes) -> Body:
        """A call of the router's own, on behalf of a request. A reply that is not JSON reads as empty."""
        client = Client()
        queued = QueuedRequest(
            first.queued.model, Prompt(), time.monotonic(), SLO(), excluded=failures.excluded
        )
        headers = [header for header in first.headers if header[0] != b"accept-encoding"]
        await self.serve(Call(queued, b"POST", target, headers, data), client)
        try:
            return Body(client.body)
        except BodyError:
            return Body(b"{}")

    def _decide(self, call: Call) -> asyncio.Future[Outcome]:
        if call.trace:
            call.trace.leave()
            call.trace.enter("wait")
        loop, queued = asyncio.get_running_loop(), call.queued
        outcome: asyncio.Future[Outcome] = loop.create_future()
        # A cancelled wait may be decided before its task runs again; `serve` then releases the plan.
        self._scheduler.submit(queued, lambda result: None if outcome.done() else outcome.set_result(result))
        if not outcome.done() and self._tick_timer is None:
            self._tick_timer = loop.call_later(TICK_SECONDS, self._tick)
        return outcome

    def _tick(self) -> None:
        self._scheduler.run()
        loop = asyncio.get_running_loop()
        self._tick_timer = loop.call_later(TICK_SECONDS, self._tick) if self._scheduler.waiting else None


def _give_up(client: Client, failure: WorkerFailed | None) -> None:
    """The last worker's own account of the failure is passed on, if it gave one."""
    reply = failure.cause if failure else None
    if isinstance(reply, ErrorReply) and not client.status:
        client.reply(reply.status, reply.headers, reply.body)
    elif isinstance(reply, ErrorReply) and reply.events:
        client.failed = True
        client.end_stream(reply.events)
    else:
        raise failure or NoWorker
