"""Builds the router's objects from its settings, and hands them to one another."""

import asyncio
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from weakref import WeakKeyDictionary

from kvrouter.api.admin import Admin
from kvrouter.api.admission import Admission
from kvrouter.api.guard import OperatorGuard
from kvrouter.api.isolation import Isolation
from kvrouter.api.keys import Keys
from kvrouter.api.operator import operator_app
from kvrouter.api.probes import Probes
from kvrouter.api.proxy import Proxy
from kvrouter.api.requests import RequestReader
from kvrouter.api.routes import PublicRoutes
from kvrouter.api.targets import Targets
from kvrouter.config.settings import ModelSettings, Settings
from kvrouter.discovery.sources import Discovery
from kvrouter.dispatch.dispatcher import Dispatcher
from kvrouter.dispatch.handshake import Handshake
from kvrouter.dispatch.legs import Legs
from kvrouter.dispatch.resume import Resumer
from kvrouter.dispatch.retries import Retries
from kvrouter.dispatch.sender import Sender
from kvrouter.dispatch.watchdog import Watchdog
from kvrouter.errors import InputError
from kvrouter.fleet.monitor import Surroundings
from kvrouter.fleet.registry import Registry, base_entry
from kvrouter.fleet.servers import Servers
from kvrouter.fleet.topology import Bandwidths
from kvrouter.fleet.worker import Worker
from kvrouter.http.upstream import Pool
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
from kvrouter.telemetry.observer import Observer
from kvrouter.telemetry.siblings import SiblingMetrics
from kvrouter.telemetry.status import Status
from kvrouter.tls import trusting
from kvrouter.vllm.connectors import Connector

log = logging.getLogger("kvrouter")

# How long the very first requests wait for the workers to say what they serve.
DISCOVERY_SECONDS = 2.0


class Router:
    def __init__(
        self,
        settings: Settings,
        policy: Policy,
        connector: Connector,
        prompts: PromptReader,
        sibling: Sibling | None = None,
    ) -> None:
        self._settings, self._prompts = settings, prompts
        self.discovered = asyncio.Event()
        url = settings.redis_url
        self._redis = redis = RedisLink(read_redis_url(url), settings.redis_namespace) if url else None
        if not redis:
            log.info("No --redis-url: the index is kept in memory, and lost on a restart")
        bandwidths = Bandwidths(settings.intra_node_gbps, settings.inter_node_gbps, settings.inter_zone_gbps)
        self.registry = registry = Registry(bandwidths=bandwidths)
        self._pools = pools = WeakKeyDictionary[Worker, Pool]()
        tls = _worker_tls(settings)
        self.servers = servers = Servers(
            Surroundings(
                registry,
                pools,
                redis,
                lambda: self._settings.api_key,
                tls,
                self._prepare_tokenizer,
                prompts.doubt,
            )
        )
        self.discovery = Discovery(settings, servers.want, redis)
        scheduler = Scheduler(policy, registry, time.monotonic, always_split=settings.vllm_pd_disaggregation)
        self._observer = observer = Observer(
            registry, settings.log_format == "json", settings.record, settings.otlp_traces_endpoint
        )
        scheduler.before_first_decision = observer.journal.explain
        sender = Sender(pools)
        self._handshake = Handshake(sender, connector, tls)
        legs = Legs(sender, self._handshake)
        retries = Retries(registry, time.monotonic)
        self.dispatcher = dispatcher = Dispatcher(scheduler, legs, retries, Resumer(prompts, registry))
        self._watchdog = Watchdog(pools, registry, settings.stall_timeout_secs, settings.idle_timeout_secs)
        channel = (
            RedisChannel(redis) if redis else LocalChannel(*sibling.sockets("load")) if sibling else None
        )
        self._gossip = gossip = Gossip(channel, registry, scheduler) if channel else None
        self.keys = keys = Keys(settings)
        self.guard = guard = OperatorGuard(settings)
        admission = Admission(settings)
        isolation = Isolation(settings)
        targets = Targets(settings)
        self._configurable = (keys, guard, admission, isolation, targets, self.discovery)
        self.requests = requests = RequestReader(registry, prompts, targets, keys, isolation)
        metrics = Metrics(
            observer,
            servers,
            scheduler,
            dispatcher,
            gossip,
            redis,
            lambda: admission.total.held_bytes,
        )
        self.status = status = Status(
            settings.policy, servers, self.discovered, prompts, scheduler, gossip, redis, sibling
        )
        proxy = Proxy(settings, keys, admission, requests, dispatcher, observer, self.discovered)
        self._siblings = SiblingMetrics(metrics.exposition, *sibling.sockets("metrics")) if sibling else None
        probes = Probes(status, (self._siblings or metrics).exposition)
        self.public_routes = PublicRoutes(
            proxy, keys, guard, registry, self.discovered, probes, observer, requests.aliases
        )
        self.operator_app = operator_app(
            status, probes, Admin(settings, self.discovery, observer.journal, requests, scheduler), guard
        )

    def configure(self, settings: Settings) -> None:
        """Take up what may change while the router runs."""
        self._settings = settings
        for part in self._configurable:
            part.configure(settings)
        self.requests.aliases.clear()
        self.requests.aliases.update(
            (alias, name) for name, model in settings.models.items() for alias in model.aliases
        )

    def begin_draining(self) -> None:
        self.status.draining = True
        self._observer.hand_over()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.configure(self._settings)
        loops = [self._await_discovery(), self._watchdog.run(), self.servers.reap()]
        loops += [source.run() for source in self.discovery.sources]
        loops += self._gossip.loops() if self._gossip else []
        loops += [self._siblings.run(), self.status.tell_siblings()] if self._siblings else []
        tasks = list(map(asyncio.create_task, loops))
        try:
            yield
        finally:
            await self._handshake.close()
            await cancel_all(tasks)
            await self.servers.close()
            self._prompts.close()
            await self._observer.close()
            if self._redis:
                await self._redis.close()

    async def _await_discovery(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DISCOVERY_SECONDS):
                for source in self.discovery.sources:
                    await source.loaded.wait()
                for monitor in list(self.servers.monitors.values()):
                    await monitor.probed.wait()
        self.discovered.set()

    def _prepare_tokenizer(self, worker: Worker) -> None:
        settings = self._settings
        name = base_entry(worker.models)["id"]
        if (model := self.registry.models[name]).base != name:
            return
        # One worker speaks for the model: others may keep the same files under another path.
        names = self.registry.names_of(name)
        own = next((settings.models[name] for name in names if name in settings.models), ModelSettings())
        location = own.tokenizer or settings.tokenizer or str(model.entry.get("root") or name)
        template = own.chat_template or settings.chat_template
        revision = own.tokenizer_revision or settings.tokenizer_revision
        self._prompts.prepare(name, TokenizerSource(location, template, own.chat_template_kwargs, revision))


def _worker_tls(settings: Settings) -> Callable[[str], ssl.SSLContext]:
    """Loading certificates takes longer than all the rest, so it is done once, and only if needed."""
    unused = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    load = cache(lambda: trusting(settings.ca_cert_path))
    try:
        if settings.ca_cert_path:
            load()
    except OSError as error:
        raise InputError(f"cannot use --ca-cert-path: {error.strerror or error}") from None
    return lambda url: load() if url.startswith("https:") else unused
