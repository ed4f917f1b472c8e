"""Keeps a monitor running for each server that is wanted. One that is not finishes its requests first."""

import asyncio
import logging
from collections.abc import Iterator, Mapping

from msgspec import structs

from kvrouter.fleet.entry import Entry
from kvrouter.fleet.monitor import Monitor, Surroundings
from kvrouter.fleet.rank import Rank
from kvrouter.tasks import cancel_all

log = logging.getLogger("kvrouter.fleet")

REAP_SECONDS = 0.25


class Servers:
    def __init__(self, surroundings: Surroundings) -> None:
        self.monitors: dict[str, Monitor] = {}
        self._surroundings = surroundings
        self._tasks: dict[Monitor, asyncio.Task[None]] = {}
        self._wanted: Mapping[str, Entry] = {}

    def ranks(self) -> Iterator[tuple[Monitor, Rank]]:
        return ((monitor, rank) for monitor in self.monitors.values() for rank in monitor.ranks)

    def want(self, entries: Mapping[str, Entry]) -> None:
        self._wanted = entries
        for url, monitor in self.monitors.items():
            entry = entries.get(url) or structs.replace(monitor.entry, draining=True)
            if entry != monitor.entry:
                log.info("%s is now %s", url, "draining" if entry.draining else f"a {entry.role} worker")
                monitor.describe(entry)
        for url, entry in entries.items():
            if url not in self.monitors:
                try:
                    monitor = self.monitors[url] = Monitor(entry, self._surroundings)
                except ValueError as error:
                    log.error("%s is left out: %s", url, error)
                    continue
                self._tasks[monitor] = asyncio.create_task(monitor.run())

    async def reap(self) -> None:
        while True:
            await asyncio.sleep(REAP_SECONDS)
            for url, monitor in list(self.monitors.items()):
                busy = any(rank.worker.ledger.own_requests or rank.pool.dependents for rank in monitor.ranks)
                if not (busy or url in self._wanted):
                    await cancel_all([self._tasks[monitor]])
                    await monitor.close()
                    del self.monitors[url], self._tasks[monitor]
                    log.info("%s is removed", url)
                    self.want(self._wanted)  # it may have come back meanwhile

    async def close(self) -> None:
        await cancel_all(self._tasks.values())
        await asyncio.gather(*(monitor.close() for monitor in self.monitors.values()))
