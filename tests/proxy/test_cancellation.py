"""A request is cancelled at each of its awaits in turn. None may leave load, bytes or a connection behind."""

import asyncio
import types
from itertools import count

import pytest

from kvrouter import Policy, Send, Warm
from tests.prompt.models import write_model
from tests.proxy.test_resume import BEGUN, PROMPT, text
from tests.support.scripted import DONE
from tests.support.stage import CHAT, COMPLETIONS, chat, until


class Winding(Policy):
    """Makes each request wait, warms it, and then splits it if it can."""

    def __init__(self):
        self.turns = {}

    def schedule(self, waiting, now):
        for request in waiting:
            turn = self.turns[request] = self.turns.get(request, 0) + 1
            workers = request.workers or request.decoders
            if turn == 2 and request.warmable_tokens:
                yield Warm(request, workers[0], 16)
            elif turn > 1:
                yield Send(request, workers[0], *request.prefillers[:1])


@types.coroutine
def cancelled_at(coroutine, number, late):
    """Cancels its task at that await: while it waits, or `late`, as the wait ends. False if it has none."""
    task, error = asyncio.current_task(), None
    for awaits in count():
        try:
            awaited = coroutine.throw(error) if error else coroutine.send(None)
        except StopIteration:
            return awaits > number
        if awaits == number:
            awaited.add_done_callback(lambda _: task.cancel()) if late and awaited else task.cancel()
        try:
            error = yield awaited
        except asyncio.CancelledError as cancellation:
            error = cancellation


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("split", [False, True])
async def test_cancellation_at_any_await_releases_everything(stage, tmp_path, split, late):
    async def script(exchange):
        body = exchange.json
        if exchange.target == "/tokenize":
            exchange.reply({"tokens": PROMPT, "max_model_len": 100})
        elif not body.get("stream"):
            exchange.reply({"kv_transfer_params": {"remote_block_ids": [[1]]}})
        elif exchange.target == COMPLETIONS:
            exchange.stream(text("z", "stop"), DONE)
        else:
            exchange.start_stream()
            exchange.write(BEGUN)
            await asyncio.sleep(0.005)
            exchange.drop()

    workers = await stage.workers(3, script, root=write_model(tmp_path))
    fleet = {"prefill": workers[:1], "decode": workers[1:]} if split else {}
    router = await stage.router(*([] if split else workers), **fleet, policy=Winding())
    router.inner.registry.eject = router.inner.registry.cool_down = lambda *args: None
    forward, reached = router.inner.public_routes._proxy.forward, []

    async def cancelled(exchange, api):
        reached.append(await cancelled_at(forward(exchange, api), number, late))

    router.inner.public_routes._proxy.forward = cancelled
    for number in count():  # noqa: B007
        reply = await router.post(CHAT, json=chat(stream=True))
        assert router.idle() and not any(worker.transfers.readers for worker in router.workers)
        assert not any(
            w.ledger.prefills.flights or w.ledger.passing_tokens or w.decoding for w in router.workers
        )
        assert (
            await router.metric("kvrouter_waiting_requests")
            == await router.metric("kvrouter_open_bytes")
            == 0
        )
        pools = router.inner._pools.values()
        await until(lambda: all(pool.connections <= set(pool._idle) for pool in pools))  # noqa: B023
        if not reached[-1]:
            break
    assert number > 8 and reply.content.startswith(BEGUN) and reply.content.endswith(DONE)
