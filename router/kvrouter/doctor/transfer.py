"""Real transfers, by which every prefiller and every decoder takes part in one."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from kvrouter.config.addresses import is_loopback
from kvrouter.dispatch.answer import Answer
from kvrouter.dispatch.context import RequestContext
from kvrouter.doctor.finding import Finding
from kvrouter.doctor.worker import REQUEST_SECONDS, fresh_tokens
from kvrouter.fleet.entry import Role
from kvrouter.fleet.worker import Worker
from kvrouter.http.errors import HttpError
from kvrouter.http.exchange import ReplyWriter
from kvrouter.http.headers import JSON_HEADERS
from kvrouter.protocols.body import Body
from kvrouter.protocols.completions import COMPLETIONS, CompletionRequest
from kvrouter.router import Router
from kvrouter.vllm.connectors import Connector, Transfer


class Watched(Connector):
    """Notes what a prefiller returns."""

    def __init__(self, inner: Connector) -> None:
        self.pins, self._inner = inner.pins, inner
        self.returned: bytes | None = None

    def prefill_params(self, transfer: Transfer) -> object:
        return self._inner.prefill_params(transfer)

    def decode_params(self, transfer: Transfer, returned: bytes | None) -> object:
        self.returned = returned
        return self._inner.decode_params(transfer, returned)

    async def concurrent_params(self, transfer: Transfer) -> object:
        # Where the legs can run one after the other, that shows more.
        return None if self.pins else await self._inner.concurrent_params(transfer)


async def check_transfers(
    router: Router, connector: Watched, versions: Mapping[str, str]
) -> AsyncIterator[Finding]:
    for model in [model for model in router.registry.models.values() if model.name == model.base]:
        prefillers, decoders = (
            [w for w in model.workers if w.role in (role, Role.ANY)] for role in (Role.PREFILL, Role.DECODE)
        )
        pairs = [
            (prefiller, decoder)
            for prefiller in prefillers
            for decoder in decoders
            if prefiller is not decoder
        ]
        read, written = set[Worker](), set[Worker]()
        for prefiller, decoder in pairs:
            if prefiller not in read or decoder not in written:
                read.add(prefiller)
                written.add(decoder)
                yield await _check(router, connector, prefiller, decoder, versions)


async def _check(
    router: Router, connector: Watched, prefiller: Worker, decoder: Worker, versions: Mapping[str, str]
) -> Finding:
    state, subject = prefiller.cache.state, f"{prefiller.name} -> {decoder.name}"
    request = CompletionRequest.for_one_token(state.model, fresh_tokens(2 * state.block_size + 1))
    queued = await router.requests.dry_run(COMPLETIONS, request.body.data)
    queued.arrival = time.monotonic()
    connector.returned = None
    answer = Answer(ReplyWriter())
    queued.excluded = tuple(
        worker for worker in router.registry.workers if worker not in (prefiller, decoder)
    )
    for worker, role in ((prefiller, Role.PREFILL), (decoder, Role.DECODE)):
        worker.role = role
    context = RequestContext(request, queued, COMPLETIONS.encode(), router.keys.forwarded(JSON_HEADERS, None))
    with suppress(HttpError, TimeoutError):
        async with asyncio.timeout(REQUEST_SECONDS):
            await router.dispatcher.serve(context, answer)
    for worker in (prefiller, decoder):
        worker.role = worker.entry.role
    host = Body(connector.returned or b"{}").get("remote_host")
    if is_loopback(host) and prefiller.node != decoder.node:
        remedy = f"Set VLLM_NIXL_SIDE_CHANNEL_HOST={urlsplit(prefiller.entry.url).hostname} on the prefiller."
        return Finding("FAIL", subject, f"the prefiller tells other nodes to read from {host}", remedy)
    if connector.pins and connector.returned is None:
        remedy = "Start it with --kv-transfer-config, and name that connector with --kv-connector."
        return Finding("FAIL", subject, "the prefiller offers no KV", remedy)
    if answer.status == 200 and (answer.worker, answer.prefiller) == (decoder.name, prefiller.name):
        return Finding("ok", subject, f"a split request took {time.monotonic() - queued.arrival:.2f} s")
    if len(both := {versions[worker.entry.url] for worker in (prefiller, decoder)}) > 1:
        return Finding(
            "FAIL",
            subject,
            f"the transfer failed between vLLM {' and '.join(sorted(both))}",
            "Run one version on both.",
        )
    remedy = "Give both one --dtype and one connector, and open VLLM_NIXL_SIDE_CHANNEL_PORT to the decoder."
    return Finding("FAIL", subject, "the transfer failed", remedy)
