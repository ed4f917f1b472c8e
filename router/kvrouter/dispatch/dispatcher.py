"""Takes a request through scheduling and out to its workers, again if one fails before the first byte."""

import asyncio
import logging

from kvrouter.dispatch.legs import RETRIED_STATUSES, Call, ErrorReply, Legs, WorkerFailed
from kvrouter.dispatch.relay import Client
from kvrouter.dispatch.upstream import ConnectError, StaleConnection
from kvrouter.fleet.registry import Registry
from kvrouter.scheduling.contract import Refuse
from kvrouter.scheduling.queue import TICK_SECONDS, Outcome, Plan, Scheduler, Ticket

log = logging.getLogger("kvrouter.dispatch")

MAX_RETRIES = 2


class Refused(Exception):
    def __init__(self, retry_after: float) -> None:
        self.retry_after = retry_after


class NoWorker(Exception):
    pass


class Dispatcher:
    def __init__(self, scheduler: Scheduler, registry: Registry, legs: Legs) -> None:
        self.retries = 0
        self._scheduler, self._registry, self._legs = scheduler, registry, legs
        self._tick_timer: asyncio.TimerHandle | None = None

    async def serve(self, call: Call, client: Client) -> None:
        """Raises Refused, NoWorker or WorkerFailed. Cancelling it aborts the workers' part."""
        ticket, failures, retrying = call.ticket, 0, False
        failure: WorkerFailed | None = None
        while failures <= MAX_RETRIES:
            completed = False
            try:
                plan = await self._decide(ticket)
                if isinstance(plan, Refuse):
                    raise Refused(plan.retry_after)
                if not isinstance(plan, Plan):
                    break
                self.retries += retrying
                retrying = False
                if plan.answer is None:
                    await self._legs.warm(call, plan)
                    continue
                await self._legs.answer(call, plan, client)
                completed = client.status == 200
                return
            except WorkerFailed as error:
                self._blame(ticket, error)
                status = error.cause.status if isinstance(error.cause, ErrorReply) else None
                if call.seeks and status == 404:
                    failure = failure or error  # the one that failed otherwise may be the one that has it
                    continue
                failure, retrying = error, True
                if client.status or (status and status not in RETRIED_STATUSES):
                    break
                failures += 1
            finally:
                self._scheduler.release(ticket, completed)
        if failure is None or not isinstance(reply := failure.cause, ErrorReply):
            raise failure or NoWorker
        await client.reply(reply.status, reply.headers, reply.body)

    async def _decide(self, ticket: Ticket) -> Outcome:
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[Outcome] = loop.create_future()
        # A cancelled wait may be decided before its task runs again; `serve` then releases the plan.
        self._scheduler.submit(ticket, lambda result: None if outcome.done() else outcome.set_result(result))
        if not outcome.done() and self._tick_timer is None:
            self._tick_timer = loop.call_later(TICK_SECONDS, self._tick)
        return await outcome

    def _tick(self) -> None:
        self._scheduler.run()
        loop = asyncio.get_running_loop()
        self._tick_timer = loop.call_later(TICK_SECONDS, self._tick) if self._scheduler.waiting else None

    def _blame(self, ticket: Ticket, failure: WorkerFailed) -> None:
        worker, cause = failure.worker, failure.cause
        if not isinstance(cause, StaleConnection):
            ticket.excluded += (worker,)
        if isinstance(cause, ConnectError) and worker.healthy:
            log.warning("%s is down: %s", worker.name, cause)
            self._registry.set_healthy(worker, False)
        else:
            level = logging.DEBUG if isinstance(cause, ErrorReply) else logging.WARNING
            log.log(level, "%s failed a request: %s", worker.name, cause)
