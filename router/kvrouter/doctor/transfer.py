"""Real transfers, by which every prefiller and every decoder takes part in one."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec

from kvrouter.config.addresses import is_loopback
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.client import Client
from kvrouter.dispatch.failures import NoWorker, WorkerFailed
from kvrouter.doctor.finding import Finding
from kvrouter.doctor.worker import REQUEST_SECONDS, fresh_tokens
from kvrouter.fleet.entry import Role
from kvrouter.fleet.worker import Worker
from kvrouter.prompt.encoder import COMPLETIONS
from kvrouter.protocols.body import Body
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
    data = msgspec.json.encode(
        {"model": state.model, "prompt": fresh_tokens(2 * state.block_size + 1), "max_tokens": 1}
    )
    queued, client = await router.calls.dry_run(COMPLETIONS, data), Client()
    queued.arrival, connector.returned = time.monotonic(), None
    queued.excluded = tuple(
        worker for worker in router.registry.workers if worker not in (prefiller, decoder)
    )
    for worker, role in ((prefiller, Role.PREFILL), (decoder, Role.DECODE)):
        worker.role = role
    with suppress(WorkerFailed, NoWorker, TimeoutError):
        async with asyncio.timeout(REQUEST_SECONDS):
            await router.dispatcher.serve(
                Call(
                    queued,
                    b"POST",
                    COMPLETIONS.encode(),
                    router.keys.forwarded([(b"content-type", b"application/json")], None),
                    data,
                    Body(data),
                    True,
                ),
                client,
            )
    for worker in (prefiller, decoder):
        worker.role = worker.entry.role
    host = Body(connector.returned or b"{}").get("remote_host")
    if is_loopback(host) and prefiller.node != decoder.node:
        remedy = f"Set VLLM_NIXL_SIDE_CHANNEL_HOST={urlsplit(prefiller.entry.url).hostname} on the prefiller."
        return Finding("FAIL", subject, f"the prefiller tells other nodes to read from {host}", remedy)
    if connector.pins and connector.returned is None:
        remedy = "Start it with --kv-transfer-config, and name that connector with --kv-connector."
        return Finding("FAIL", subject, "the prefiller offers no KV", remedy)
    if client.status == 200 and client.served_by == (decoder.name, prefiller.name):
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
