"""Workers that are the pods with certain labels. Importing this module imports lightkube."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

from lightkube import AsyncClient
from lightkube.resources.core_v1 import Pod

from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry, Role

log = logging.getLogger("kvrouter.discovery")

ROLE_LABEL, NODE_LABEL, ZONE_LABEL = "kvrouter/role", "kvrouter/node", "topology.kubernetes.io/zone"
RETRY_SECONDS = 1.0
# A watch is begun afresh this often, which takes up a rotated token and ends a connection that is dead.
WATCH_SECONDS = 120


class Pods:
    def __init__(
        self, roster: Roster, labels: Sequence[str], role: Role, namespace: str | None, port: int
    ) -> None:
        self.loaded = asyncio.Event()
        self._roster, self._role, self._namespace, self._port = roster, role, namespace, port
        self._labels: dict[str, Any] = dict(label.split("=") for label in labels)
        self._problem = ""

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(WATCH_SECONDS):
                    await self._list_and_watch()
            except TimeoutError:
                continue
            except Exception as error:
                # An expired watch comes here too. The workers stay as they were until the next list.
                if (problem := f"{type(error).__name__}: {error}") != self._problem:
                    log.warning("Pods cannot be watched: %s", problem)
                self._problem = problem
            self.loaded.set()
            await asyncio.sleep(RETRY_SECONDS)

    async def _list_and_watch(self) -> None:
        client = await asyncio.to_thread(AsyncClient, namespace=self._namespace)
        try:
            listing = client.list(Pod, labels=self._labels)
            pods = {_name(pod): self._entry(pod) async for pod in listing}
            self._problem = ""
            self._publish(pods)
            async for event, pod in client.watch(
                Pod, labels=self._labels, resource_version=listing.resourceVersion
            ):
                if event not in ("ADDED", "MODIFIED", "DELETED"):
                    return
                pods[_name(pod)] = None if event == "DELETED" else self._entry(pod)
                self._publish(pods)
        finally:
            await client.close()

    def _publish(self, pods: dict[str, Entry | None]) -> None:
        self._roster.list_from(f"pods {self._role}", filter(None, pods.values()))
        self.loaded.set()

    def _entry(self, pod: Any) -> Entry | None:
        meta, status = pod.metadata, pod.status
        if not (status and status.podIP and status.phase == "Running"):
            return None
        labels, host = meta.labels or {}, f"[{status.podIP}]" if ":" in status.podIP else status.podIP
        ready = any(each.type == "Ready" and each.status == "True" for each in status.conditions or ())
        try:
            role = Role(labels.get(ROLE_LABEL, self._role).lower())
        except ValueError:
            log.warning(
                "The pod %s is left out: its label %s is none of %s", meta.name, ROLE_LABEL, ", ".join(Role)
            )
            return None
        node, zone = labels.get(NODE_LABEL) or pod.spec.nodeName or "", labels.get(ZONE_LABEL, "")
        draining = meta.deletionTimestamp is not None or not ready
        return Entry(f"http://{host}:{self._port}", role, node=node, zone=zone, draining=draining)


def _name(pod: Any) -> str:
    return str(pod.metadata.name)
