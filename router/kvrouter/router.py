"""Builds the router's objects from its settings, and hands them to one another."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx

from kvrouter.api.admission import Admission
from kvrouter.api.calls import CallReader
from kvrouter.api.operator import operator_app
from kvrouter.api.probes import Probes
from kvrouter.api.proxy import Proxy
from kvrouter.api.routes import PublicRoutes
from kvrouter.api.targets import Targets
from kvrouter.config.settings import ModelSettings, Settings, WorkerSettings
from kvrouter.dispatch.connectors import CONNECTORS
from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.dispatch.legs import Legs
from kvrouter.dispatch.resume import Resumer
from kvrouter.dispatch.retries import Retries
from kvrouter.dispatch.watchdog import Watchdog
from kvrouter.errors import InputError
from kvrouter.fleet.monitor import Monitor
from kvrouter.fleet.registry import Registry, base_entry
from kvrouter.fleet.reports import event_source
from kvrouter.fleet.upstream import IDLE_SECONDS, Pool
from kvrouter.fleet.worker import Worker
from kvrouter.index.feed import Feed
from kvrouter.index.redis_link import RedisLink
from kvrouter.index.redis_url import read_redis_url
from kvrouter.processes import Sibling
from kvrouter.prompt.reader import PromptReader, TokenizerSource
from kvrouter.scheduling.channels import LocalChannel, RedisChannel
from kvrouter.scheduling.contract import Policy
from kvrouter.scheduling.gossip import Gossip
from kvrouter.scheduling.queue import Scheduler
from kvrouter.tasks import cancel_all
from kvrouter.telemetry.metrics import Metrics
from kvrouter.telemetry.recorder import Recorder
from kvrouter.telemetry.siblings import SiblingMetrics
from kvrouter.telemetry.status import Status

log = logging.getLogger("kvrouter")

PROBE_TIMEOUT_SECONDS = 5.0
# How long the very first requests wait for the workers to say what they serve.
DISCOVERY_SECONDS = 2.0


class Router:
    def __init__(
        self, settings: Settings, policy: Policy, prompts: PromptReader, sibling: Sibling | None = None
    ) -> None:
        self._settings, self._prompts = settings, prompts
        self._discovered = asyncio.Event()
        url = settings.redis_url
        self._redis = redis = RedisLink(read_redis_url(url), settings.redis_namespace) if url else None
        if not redis:
            log.info("No --redis-url: the index is kept in memory, and lost on a restart")
        workers = [Worker(entry.url, entry.role, time.monotonic) for entry in settings.workers]
        self.registry = registry = Registry(workers)
        self._tls = _worker_tls(settings)
        self._pools = {worker: Pool(worker.name, self._tls) for worker in workers}
        self._monitors = list(map(self._monitor, workers, settings.workers))
        scheduler = Scheduler(policy, registry, time.monotonic, always_split=settings.vllm_pd_disaggregation)
        self._legs = Legs(scheduler, self._pools, CONNECTORS[settings.kv_connector]())
        retries = Retries(registry, time.monotonic)
        dispatcher = Dispatcher(scheduler, self._legs, retries, Resumer(prompts, registry))
        self._watchdog = Watchdog(
            self._pools, registry, settings.stall_timeout_secs, settings.idle_timeout_secs
        )
        channel = (
            RedisChannel(redis) if redis else LocalChannel(*sibling.sockets("load")) if sibling else None
        )
        self._gossip = gossip = Gossip(channel, registry, scheduler) if channel else None
        admission = Admission(settings)
        metrics = Metrics(
            registry, self._monitors, scheduler, dispatcher, gossip, redis, lambda: admission.total.held_bytes
        )
        self.status = status = Status(settings.policy, self._monitors, prompts, scheduler, gossip, redis)
        self._recorder = Recorder(settings.record) if settings.record else None
        proxy = Proxy(
            admission,
            CallReader(registry, prompts, Targets(settings), admission),
            dispatcher,
            metrics,
            self._discovered,
            settings.max_payload_size,
            settings.request_timeout_secs,
            self._recorder,
        )
        self._siblings = SiblingMetrics(metrics.page, *sibling.sockets("metrics")) if sibling else None
        probes = Probes(status, (self._siblings or metrics).exposition)
        self.public_routes = PublicRoutes(proxy, admission, registry, self._discovered, probes, metrics)
        self.operator_app = operator_app(status, probes)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        loops = [
            self._await_discovery(),
            self._watchdog.run(),
            *(monitor.run() for monitor in self._monitors),
        ]
        loops += self._gossip.loops() if self._gossip else []
        loops += [self._siblings.run()] if self._siblings else []
        tasks = list(map(asyncio.create_task, loops))
        try:
            yield
        finally:
            await self._legs.close()
            await cancel_all(tasks)
            await asyncio.gather(*(monitor.close() for monitor in self._monitors))
            self._prompts.close()
            if self._recorder:
                await asyncio.to_thread(self._recorder.close)
            if self._redis:
                await self._redis.close()

    async def _await_discovery(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCOVERY_SECONDS):
                for monitor in self._monitors:
                    await monitor.probed.wait()
        self._discovered.set()

    def _monitor(self, worker: Worker, entry: WorkerSettings) -> Monitor:
        key, events = self._settings.api_key, entry.kv_events
        client = httpx.AsyncClient(
            base_url=worker.name,
            headers={"authorization": f"Bearer {key}"} if key else None,
            timeout=PROBE_TIMEOUT_SECONDS,
            limits=httpx.Limits(keepalive_expiry=IDLE_SECONDS),
            verify=self._tls,
            trust_env=False,  # requests go straight to the worker, so probes must too
        )
        source = event_source(events.endpoint, events.replay_endpoint, worker.name) if events else None
        feed = Feed(worker.name, worker.cache, self._redis)
        on_dead = self._pools[worker].fail_unanswered
        return Monitor(
            worker,
            client,
            Pool(worker.name, self._tls),
            feed,
            source,
            self.registry,
            self._prepare_tokenizer,
            on_dead,
            self._prompts.doubt,
        )

    def _prepare_tokenizer(self, worker: Worker) -> None:
        settings = self._settings
        name = base_entry(worker.models)["id"]
        if (model := self.registry.models[name]).base != name:
            return
        # One worker speaks for the model: others may keep the same files under another path.
        names = [
            other.name for other in self.registry.models.values() if other.base == name and not other.adapter
        ]
        own = next((settings.models[name] for name in names if name in settings.models), ModelSettings())
        location = own.tokenizer or settings.tokenizer or str(model.entry.get("root") or name)
        template = own.chat_template or settings.chat_template
        self._prompts.prepare(name, TokenizerSource(location, template, own.chat_template_kwargs))


def _worker_tls(settings: Settings) -> ssl.SSLContext:
    """Loading certificates takes longer than all the rest, so it is done once, and only if needed."""
    if not any(worker.url.startswith("https:") for worker in settings.workers):
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=settings.ca_cert_path)
    except OSError as error:
        raise InputError(f"cannot use --ca-cert-path: {error.strerror or error}") from None
