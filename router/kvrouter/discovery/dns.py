"""Workers that are named by a DNS name with many addresses, such as a headless Service's."""

import asyncio
import logging
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from msgspec import structs

from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry
from kvrouter.hosts import Host
from kvrouter.tasks import cancel_all

log = logging.getLogger("kvrouter.discovery")

RESOLVE_SECONDS = 5.0
# A DNS server that has just started may deny a name once or twice.
DENIALS_TO_DRAIN = 3
# With these the resolver has answered: there is no such name (NXDOMAIN), or it has no address.
_DENIALS = (socket.EAI_NONAME, socket.EAI_NODATA)


class Dns:
    def __init__(self, roster: Roster) -> None:
        self.loaded = asyncio.Event()
        self._roster = roster
        self._entries: list[Entry] = []
        self._followed: dict[str, _Name] = {}
        self._changed = asyncio.Event()

    @property
    def names(self) -> list[Entry]:
        return self._entries

    @names.setter
    def names(self, entries: list[Entry]) -> None:
        self._entries = entries
        self._changed.set()

    async def run(self) -> None:
        try:
            while True:
                self._changed.clear()
                self._follow_names()
                self._publish()
                await self._changed.wait()
        finally:
            await cancel_all(name.task for name in self._followed.values())

    def _follow_names(self) -> None:
        urls = {entry.url for entry in self._entries}
        for url in self._followed.keys() - urls:
            self._followed.pop(url).task.cancel()
        for url in urls - self._followed.keys():
            self._followed[url] = _Name(url, self._changed.set)

    def _publish(self) -> None:
        workers = [
            structs.replace(entry, url=url)
            for entry in self._entries
            for url in self._followed[entry.url].worker_urls or ()
        ]
        try:
            self._roster.list_from("dns", workers)
        except Exception:
            # One odd error must not end discovery.
            log.exception("The addresses could not be taken up")
        if all(name.worker_urls is not None for name in self._followed.values()):
            self.loaded.set()


class _Name:
    """Looks one name up again and again, in a thread of its own, so that a slow name delays no other."""

    def __init__(self, url: str, on_change: Callable[[], None]) -> None:
        self.worker_urls: list[str] | None = None  # None until the first lookup has ended
        self._url = urlsplit(url)
        self._on_change = on_change
        self._host = Host(self._url.hostname or "")
        self._denials = 0  # since it last had an address
        self._problem = ""
        self.task = asyncio.create_task(self._follow())

    async def _follow(self) -> None:
        while True:
            urls = await self._resolve()
            if urls != self.worker_urls:
                self.worker_urls = urls
                self._on_change()
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _resolve(self) -> list[str]:
        try:
            urls = await self._look_up()
        except OSError as error:
            return self._after_failure(error)
        self._denials = 0
        self._problem = ""
        return urls

    def _after_failure(self, error: OSError) -> list[str]:
        if error.errno in _DENIALS:
            self._denials += 1
        if self._denials >= DENIALS_TO_DRAIN:
            # Other pods inherit the addresses, and must not get the prompts.
            self._report("has no address, so its workers are drained")
            return []
        # The last answer stays: workers' health is known better than the resolver's.
        self._report(f"does not resolve ({error})")
        return self.worker_urls or []

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            log.warning("%s %s", self._url.hostname, problem)
        self._problem = problem

    async def _look_up(self) -> list[str]:
        addresses = await self._host.addresses()
        hosts = {address for address in addresses if ":" not in address}
        # A worker that has both kinds of address must not count twice.
        if not hosts:
            hosts = {f"[{address}]" for address in addresses}
        return [f"http://{host}:{self._url.port or 80}{self._url.path}" for host in sorted(hosts)]
