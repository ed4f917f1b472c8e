"""One attempt at a plan: the prefill leg if there is one, the hand-over, and the answer."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Raw

from kvrouter.dispatch import sse, usage
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.connectors import Connector
from kvrouter.dispatch.failures import RETRIED_STATUSES, ErrorReply, WorkerFailed
from kvrouter.dispatch.headers import for_client, for_worker
from kvrouter.dispatch.relay import relay
from kvrouter.fleet.upstream import (
    ConnectError,
    Connection,
    Headers,
    OutOfSockets,
    Pool,
    StaleConnection,
    UpstreamError,
)
from kvrouter.fleet.worker import Worker
from kvrouter.prompt.body import Body, BodyError
from kvrouter.scheduling.queue import Plan, Scheduler, Ticket

MAX_REPLY_BYTES = 1 << 26  # of an error or a prefill leg
MAX_RELEASES = 1024
RELEASE_SECONDS = 30.0  # by then the prefiller's lease has run out


@dataclass(slots=True)
class Call:
    """What to send for one client request."""

    ticket: Ticket
    method: bytes
    target: bytes
    headers: Headers
    data: bytes
    body: Body | None = None
    ends_with_done: bool = False
    # It names a stored response, which only one worker has: a 404 means "ask the next".
    seeks: bool = False
    # The true hit, once warming has made the workers' figures meaningless.
    cached_tokens: int | None = None
    splice: Callable[[bytes], bytes] | None = None  # for the events of a continuation


class Legs:
    def __init__(self, scheduler: Scheduler, pools: Mapping[Worker, Pool], connector: Connector) -> None:
        self._scheduler, self._pools, self._connector = scheduler, pools, connector
        self._releases: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        if self._releases:
            await asyncio.wait(self._releases, timeout=2)
        for pool in self._pools.values():
            pool.close()

    async def answer(self, call: Call, plan: Plan, client: Client) -> None:
        assert plan.answer
        worker, cached_tokens, handle = plan.answer.worker, call.cached_tokens, None
        # Both legs carry the same request id, by which older vLLMs pair them.
        edited = bool(plan.prefill or call.splice) or cached_tokens is not None
        headers = for_worker(call.headers, readable_reply=edited)
        if plan.prefill:
            assert call.body
            data = self._connector.prefill_body(call.body)
            prefilled = await self._prefill(call, plan, call.target, headers, data)
            handle = self._connector.handle(prefilled)
            if handle is not None and cached_tokens is None:
                cached_tokens = usage.cached_tokens(prefilled.data)
        try:
            if handle is None:
                reply = await self._exchange(worker, call.method, call.target, headers, call.data)
            else:
                reply = await self._hand_over(call, worker, headers, handle)
            readers = self._pools[plan.prefill.worker].readers if plan.prefill else {}
            readers[reply] = partial(worker.ledger.awaits_prefill, plan.answer.flight)
            try:
                await reply.readable()
                if reply.status in RETRIED_STATUSES or (call.seeks and reply.status == 404):
                    raise await _error_reply(reply)
                progress = partial(self._scheduler.progress, plan.answer) if reply.status == 200 else _ignore
                await relay(reply, client, progress, _editor(call, cached_tokens), call.ends_with_done)
            finally:
                readers.pop(reply, None)
                reply.release()
        except (UpstreamError, ErrorReply) as error:
            raise WorkerFailed(worker, error) from None

    async def warm(self, call: Call, plan: Plan) -> None:
        assert plan.prefill
        prompt = call.ticket.prompt
        request = {
            "model": call.ticket.model or None,
            "prompt": prompt.token_ids(plan.prefill.flight.prompt_tokens),
            "max_tokens": 1,
            "cache_salt": prompt.salt or None,
            "priority": call.body.get("priority", 0) if call.body else 0,
        }
        headers = for_worker(call.headers, readable_reply=True)
        warmed = await self._prefill(call, plan, b"/v1/completions", headers, msgspec.json.encode(request))
        if call.cached_tokens is None:
            call.cached_tokens = usage.cached_tokens(warmed.data)

    async def _prefill(self, call: Call, plan: Plan, target: bytes, headers: bytes, data: bytes) -> Body:
        assert plan.prefill
        worker = plan.prefill.worker

        def abandoned(reply: Connection) -> None:
            # The client left just as the reply came: closing the connection no longer frees the blocks.
            if plan.answer and reply.done and reply.status == 200:
                with suppress(BodyError):
                    if (handle := self._connector.handle(Body(reply.take()))) is not None:
                        self._release_blocks(call, plan.answer.worker, headers, handle)

        try:
            reply = await self._exchange(worker, b"POST", target, headers, data, abandoned)
            try:
                if reply.status != 200:
                    raise WorkerFailed(worker, await _error_reply(reply))
                prefilled = Body(await reply.read_all(MAX_REPLY_BYTES))
                if usage.was_aborted(prefilled.data):
                    raise WorkerFailed(worker, sse.aborted())
            finally:
                reply.release()
        except (UpstreamError, BodyError) as error:
            raise WorkerFailed(worker, error) from None
        self._scheduler.prefilled(plan)
        return prefilled

    async def _exchange(
        self,
        worker: Worker,
        method: bytes,
        target: bytes,
        headers: bytes,
        data: bytes,
        abandoned: Callable[[Connection], None] | None = None,
    ) -> Connection:
        """Returns once the reply's body has begun. A stale connection is retried once, on a fresh one."""
        fresh = False
        while True:
            try:
                connection = await self._pools[worker].acquire(fresh=fresh)
            except ConnectError as error:
                # If it was sent before, it may be what killed the worker, and must not try every other.
                raise UpstreamError(str(error)) if fresh else error from None
            connection.send(method, target, headers, data)
            try:
                await connection.readable()
            except StaleConnection:
                fresh = True
            except BaseException:
                if abandoned:
                    abandoned(connection)
                connection.close()
                raise
            else:
                return connection

    async def _hand_over(self, call: Call, decoder: Worker, headers: bytes, handle: Raw) -> Connection:
        """A handle is sent at most once: a decoder that failed may have read, and so freed, its blocks."""
        assert call.body
        try:
            if not decoder.healthy:
                raise ConnectError("it went down during the prefill")
            connection = await self._pools[decoder].acquire()
        except BaseException:
            self._release_blocks(call, decoder, headers, handle)
            raise
        connection.send(b"POST", call.target, headers, self._connector.decode_body(call.body, handle))
        return connection

    def _release_blocks(self, call: Call, decoder: Worker, headers: bytes, handle: Raw) -> None:
        """Free a prefiller's pinned blocks, whose handle no decoder was sent."""
        assert call.body
        if len(self._releases) < MAX_RELEASES:
            others = [worker for worker in call.ticket.decoders if worker is not decoder]
            data = self._connector.release_body(call.body, handle)
            task = asyncio.create_task(self._release([decoder, *others], call.target, headers, data))
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

    async def _release(self, decoders: list[Worker], target: bytes, headers: bytes, data: bytes) -> None:
        with suppress(TimeoutError, UpstreamError, OutOfSockets):
            async with asyncio.timeout(RELEASE_SECONDS):
                for decoder in sorted(decoders, key=lambda worker: not worker.healthy):
                    try:
                        connection = await self._pools[decoder].acquire(fresh=True)
                    except ConnectError:
                        continue
                    connection.send(b"POST", target, headers, data)
                    try:
                        await connection.read_all(MAX_REPLY_BYTES)
                    finally:
                        connection.release()
                    return


def _editor(call: Call, cached_tokens: int | None) -> Callable[[bytes], bytes] | None:
    if cached_tokens is None:
        return call.splice
    splice = call.splice or bytes
    return lambda data: splice(usage.with_cached_tokens(data, cached_tokens))


async def _error_reply(reply: Connection) -> ErrorReply:
    return ErrorReply(reply.status, for_client(reply.headers)[0], await reply.read_all(MAX_REPLY_BYTES))


def _ignore(tokens: int) -> None:
    pass
