"""Runs a prefill leg, and gets its KV to a decode leg."""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import httpx

from kvrouter.dispatch import sse, usage
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.failures import TransferFailed, WorkerFailed
from kvrouter.dispatch.sender import MAX_REPLY_BYTES, Sender, error_reply
from kvrouter.dispatch.splitting import one_token, with_params
from kvrouter.fleet.worker import Worker
from kvrouter.http.errors import ConnectError, OutOfSockets, UpstreamError
from kvrouter.http.upstream import Connection
from kvrouter.prompt.encoder import RESPONSES
from kvrouter.protocols.body import Body, BodyError
from kvrouter.scheduling.queue import Plan, Scheduler
from kvrouter.vllm.connectors import Connector, Transfer

MAX_RELEASES = 1024
RELEASE_SECONDS = 30.0  # by then the prefiller's lease has run out
QUERY_SECONDS = 2.0


class Handshake:
    def __init__(
        self, scheduler: Scheduler, sender: Sender, connector: Connector, tls: Callable[[str], ssl.SSLContext]
    ) -> None:
        self._scheduler, self._sender, self._connector = scheduler, sender, connector
        self._tls = tls
        self._releases: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        if self._releases:
            await asyncio.wait(self._releases, timeout=2)

    async def split(
        self, call: Call, plan: Plan, request_id: str, headers: bytes
    ) -> tuple[Connection, int | None]:
        """The decode leg's reply, and the prefiller's hit if the decoder's would mislead.

        Raises WorkerFailed, or for the decoder, UpstreamError.
        """
        assert plan.prefill and plan.answer and call.body
        prefiller, decoder, connector = plan.prefill.worker, plan.answer.worker, self._connector
        entry = prefiller.entry
        transfer = Transfer(
            id=request_id,
            prefiller_url=entry.url,
            prefiller_rank=prefiller.rank,
            prefiller_local_rank=prefiller.local_rank,
            bootstrap_port=entry.bootstrap_port,
            known=prefiller.coordinates,
            get_json=self._get_json,
        )
        try:
            data = one_token(call.target, call.body, connector.prefill_params(transfer))
            concurrent = await connector.concurrent_params(transfer)
        except Exception as error:
            raise _pair_failed(decoder, error) from None
        if concurrent is not None and prefiller.numbering and call.target.startswith(RESPONSES.encode()):
            # Before 0.35 any rank may prefill on this route, so the decoder could wait for the wrong one.
            self._scheduler.prefilled(plan, skipped=True)
            return await self._sender.exchange(decoder, b"POST", call.target, headers, call.data), None
        if concurrent is not None:
            return await self._side_by_side(call, plan, headers, data, concurrent)

        def abandoned(reply: Connection) -> None:
            # The client left just as the reply came: closing the connection no longer frees the blocks.
            if reply.done and reply.status == 200:
                with suppress(BodyError):
                    self._release(
                        call,
                        decoder,
                        headers,
                        connector.decode_params(transfer, _returned(Body(reply.take()))),
                    )

        prefilled = await self.prefill(call, plan, call.target, headers, data, abandoned)
        headers += call.enter("decode", decoder)
        try:
            params = connector.decode_params(transfer, _returned(prefilled))
        except Exception as error:
            raise _pair_failed(decoder, error) from None
        if params is None:
            reply = await self._sender.exchange(decoder, b"POST", call.target, headers, call.data)
            return reply, None if connector.pins else usage.cached_tokens(prefilled.data)
        try:
            if not decoder.healthy:
                raise ConnectError("it went down during the prefill")
            # At most once: a decoder that failed may have read, and so freed, the blocks.
            reply = await self._sender.once(decoder, call.target, headers, with_params(call.body, params))
        except BaseException:
            self._release(call, decoder, headers, params)
            raise
        return reply, usage.cached_tokens(prefilled.data)

    async def prefill(
        self,
        call: Call,
        plan: Plan,
        target: bytes,
        headers: bytes,
        data: bytes,
        abandoned: Callable[[Connection], None] | None = None,
    ) -> Body:
        """Raises WorkerFailed."""
        assert plan.prefill
        worker = plan.prefill.worker
        headers += call.enter("prefill", worker)
        try:
            reply = await self._sender.exchange(worker, b"POST", target, headers, data, abandoned)
            try:
                if reply.status != 200:
                    raise WorkerFailed(worker, await error_reply(reply))
                prefilled = Body(await reply.read_all(MAX_REPLY_BYTES))
                if usage.was_aborted(prefilled.data):
                    raise WorkerFailed(worker, sse.aborted())
            finally:
                reply.release()
        except (UpstreamError, BodyError) as error:
            raise WorkerFailed(worker, error) from None
        if call.trace:
            call.trace.leave("prefill")
        self._scheduler.prefilled(plan)
        return prefilled

    async def _side_by_side(
        self, call: Call, plan: Plan, headers: bytes, data: bytes, params: object
    ) -> tuple[Connection, int | None]:
        """Each leg would wait minutes for the other, so the failure of either ends both."""
        assert plan.answer and call.body
        reply = await self._sender.once(
            plan.answer.worker,
            call.target,
            headers + call.enter("decode", plan.answer.worker),
            with_params(call.body, params),
        )
        prefill = asyncio.create_task(self.prefill(call, plan, call.target, headers, data))
        decode = asyncio.create_task(reply.shows(lambda data: sse.cut_at_failure(data)[1]))
        try:
            await asyncio.wait([prefill, decode], return_when=asyncio.FIRST_COMPLETED)
            if not prefill.done():
                plan.answer.flight.timed = False
                return reply, None
            return reply, usage.cached_tokens((await prefill).data)
        except BaseException:
            reply.close()
            raise
        finally:
            decode.cancel()
            if not (prefill.cancel() or prefill.cancelled()):
                prefill.exception()  # or asyncio would log it

    async def _get_json(self, url: str) -> Any:
        async with httpx.AsyncClient(trust_env=False, timeout=QUERY_SECONDS, verify=self._tls(url)) as client:
            return (await client.get(url)).raise_for_status().json()

    def _release(self, call: Call, decoder: Worker, headers: bytes, params: object) -> None:
        """Free pinned blocks of which no decoder was told. vLLM has no route for that, so one reads them."""
        assert call.body
        if self._connector.pins and params is not None and len(self._releases) < MAX_RELEASES:
            others = [worker for worker in call.queued.decoders if worker is not decoder]
            data = one_token(call.target, call.body, params)
            task = asyncio.create_task(self._read_once([decoder, *others], call.target, headers, data))
            self._releases.add(task)
            task.add_done_callback(self._releases.discard)

    async def _read_once(self, decoders: list[Worker], target: bytes, headers: bytes, data: bytes) -> None:
        with suppress(TimeoutError, UpstreamError, OutOfSockets):
            async with asyncio.timeout(RELEASE_SECONDS):
                for decoder in sorted(decoders, key=lambda worker: not worker.healthy):
                    try:
                        reply = await self._sender.once(decoder, target, headers, data, fresh=True)
                    except ConnectError:
                        continue
                    try:
                        await reply.read_all(MAX_REPLY_BYTES)
                    finally:
                        reply.release()
                    return


def _pair_failed(decoder: Worker, error: Exception) -> WorkerFailed:
    return WorkerFailed(decoder, TransferFailed(f"the connector raised {error!r}"))


def _returned(prefilled: Body) -> bytes | None:
    return bytes(prefilled.fields["kv_transfer_params"]) if prefilled.get("kv_transfer_params") else None
