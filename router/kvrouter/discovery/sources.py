"""All the places that workers are learned from."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from typing import Protocol

from kvrouter.config.addresses import DNS_SCHEME
from kvrouter.config.settings import Settings
from kvrouter.discovery.dns import Dns
from kvrouter.discovery.fleet_sources import selector_sources, url_sources
from kvrouter.discovery.roster import Roster
from kvrouter.discovery.shared_changes import SharedChanges
from kvrouter.fleet.entry import Entry, Role
from kvrouter.index.redis_link import RedisLink


class Source(Protocol):
    loaded: asyncio.Event  # it has been tried once

    def run(self) -> Coroutine[None, None, None]: ...


class Discovery:
    def __init__(
        self, settings: Settings, want: Callable[[Mapping[str, Entry]], None], redis: RedisLink | None
    ) -> None:
        self.roster = Roster(want)
        self.shared = SharedChanges(self.roster, redis) if redis else None
        self._redis = redis
        self._selectors = selector_sources(settings, redis.locality) if redis else frozenset()
        self._dns = Dns(self.roster)
        self.sources: list[Source] = [self._dns, *filter(None, [self.shared])]
        if settings.service_discovery:
            from kvrouter.discovery.kubernetes import Pods

            place = settings.service_discovery_namespace, settings.service_discovery_port
            selectors = settings.selector, settings.prefill_selector, settings.decode_selector
            self.sources += [
                Pods(self.roster, labels, role, *place)
                for labels, role in zip(selectors, Role, strict=False)
                if labels
            ]

    def configure(self, settings: Settings) -> None:
        self._dns.names = [entry for entry in settings.workers if entry.url.startswith(DNS_SCHEME)]
        static = [entry for entry in settings.workers if not entry.url.startswith(DNS_SCHEME)]
        self.roster.list_from("config", static)
        if self._redis:
            self._redis.sources = self._selectors | url_sources(settings, self._redis.locality)
