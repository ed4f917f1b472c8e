"""One attempt at a plan: the prefill leg if there is one, and the answer."""

from collections.abc import Callable
from functools import partial

import msgspec

from kvrouter.dispatch import usage
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import RETRIED_STATUSES, ErrorReply, WorkerFailed
from kvrouter.dispatch.handshake import Handshake
from kvrouter.dispatch.headers import for_worker
from kvrouter.dispatch.relay import relay
from kvrouter.dispatch.request_ids import new_request_id, opaque_name
from kvrouter.dispatch.sender import Sender, error_reply
from kvrouter.dispatch.tunnel import tunnel
from kvrouter.http.errors import UpstreamError
from kvrouter.prompt.encoder import RESPONSES
from kvrouter.protocols.body import Body
from kvrouter.scheduling.queue import Plan, Scheduler

_RESPONSES = RESPONSES.encode()


class Legs:
    def __init__(self, scheduler: Scheduler, sender: Sender, handshake: Handshake) -> None:
        self._scheduler, self._sender, self._handshake = scheduler, sender, handshake

    async def answer(self, call: Call, plan: Plan, client: Client) -> None:
        """Raises WorkerFailed."""
        assert plan.answer
        worker, cached_tokens, pools = plan.answer.worker, call.cached_tokens, self._sender.pools
        edited = bool(plan.prefill or call.splice) or cached_tokens is not None
        # Both legs carry the same id, by which some connectors pair them.
        request_id = new_request_id(worker, call.tenant)
        headers = for_worker(call.headers, request_id, readable_reply=edited)
        if call.body and call.target.startswith(_RESPONSES):  # this route reads no such header
            call.body = Body(call.body.edited({"request_id": f"resp_{request_id}"}))
            call.data = call.body.data
        client.served_by = worker.name, plan.prefill.worker.name if plan.prefill else ""
        client.shown_as = client.served_by
        if call.tenant:
            client.shown_as = opaque_name(worker), opaque_name(plan.prefill.worker) if plan.prefill else ""
        leg, scheduler, pace = plan.answer, self._scheduler, client.pace

        def progress(tokens: int) -> None:
            scheduler.progress(leg, tokens)
            if pace:
                pace.count(tokens)

        try:
            if call.websocket:
                return await tunnel(
                    pools[worker], call.target, headers + worker.rank_header, client, progress
                )
            if plan.prefill:
                reply, hit = await self._handshake.split(call, plan, request_id, headers)
                cached_tokens = hit if cached_tokens is None else cached_tokens
                pools[plan.prefill.worker].readers[reply] = partial(
                    worker.ledger.awaits_prefill, plan.answer.flight
                )
            else:
                headers += call.enter("whole", worker)
                reply = await self._sender.exchange(worker, call.method, call.target, headers, call.data)
            try:
                if plan.prefill:
                    await reply.readable()
                # With ranks, a 400 may be the router's own fault.
                if not (served := reply.status == 200) and reply.status in (
                    *RETRIED_STATUSES,
                    call.seeks and 404,
                    worker.numbering and 400,
                ):
                    raise await error_reply(reply)
                await relay(
                    reply,
                    client,
                    progress if served else _ignore,
                    _editor(call, cached_tokens) if edited else None,
                    call.ends_with_done,
                )
            finally:
                if plan.prefill:
                    pools[plan.prefill.worker].readers.pop(reply, None)
                reply.release()
        except (UpstreamError, ErrorReply) as error:
            raise WorkerFailed(worker, error) from None

    async def warm(self, call: Call, plan: Plan) -> None:
        """Raises WorkerFailed."""
        assert plan.prefill
        prompt = call.queued.prompt
        request = {
            "model": call.queued.model or None,
            "prompt": prompt.token_ids(plan.prefill.flight.prompt_tokens),
            "max_tokens": 1,
            "cache_salt": prompt.salt or None,
            "priority": call.body.get("priority", 0) if call.body else 0,
        }
        headers = for_worker(
            call.headers, new_request_id(plan.prefill.worker, call.tenant), readable_reply=True
        )
        warmed = await self._handshake.prefill(
            call, plan, b"/v1/completions", headers, msgspec.json.encode(request)
        )
        if call.cached_tokens is None:
            call.cached_tokens = usage.cached_tokens(warmed.data)


def _editor(call: Call, cached_tokens: int | None) -> Callable[[bytes], bytes] | None:
    if cached_tokens is None or not call.ends_with_done:
        return call.splice
    splice = call.splice or bytes
    return lambda data: splice(usage.with_cached_tokens(data, cached_tokens))


def _ignore(tokens: int) -> None:
    pass
