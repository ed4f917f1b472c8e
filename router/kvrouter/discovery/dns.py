"""Workers that are named by a DNS name with many addresses, such as a headless Service's."""

import asyncio
import logging
import socket
from urllib.parse import urlsplit

from msgspec import structs

from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry

log = logging.getLogger("kvrouter.discovery")

RESOLVE_SECONDS = 5.0


class Dns:
    def __init__(self, roster: Roster) -> None:
        self.names: list[Entry] = []
        self.loaded = asyncio.Event()
        self._roster = roster
        self._addresses: dict[str, list[str]] = {}
        self._failing: set[str] = set()

    async def run(self) -> None:
        while True:
            names = self.names
            found = await asyncio.gather(*(self._resolve(entry.url) for entry in names))
            self._addresses = {entry.url: urls for entry, urls in zip(names, found, strict=True)}
            self._roster.list_from(
                "dns", (structs.replace(each, url=url) for each in names for url in self._addresses[each.url])
            )
            self.loaded.set()
            await asyncio.sleep(RESOLVE_SECONDS)

    async def _resolve(self, url: str) -> list[str]:
        """If it fails, the last answer stays: workers' health is known better than the resolver's."""
        parts = urlsplit(url)
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, parts.hostname, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if url not in self._failing:
                log.warning("%s does not resolve: %s", parts.hostname, error)
            self._failing.add(url)
            return self._addresses.get(url, [])
        self._failing.discard(url)
        # A worker that has both kinds of address must not count twice.
        hosts = {str(each[4][0]) for each in found if each[0] == socket.AF_INET} or {
            f"[{each[4][0]}]" for each in found
        }
        return [f"http://{host}:{parts.port or 80}{parts.path}" for host in sorted(hosts)]
