"""Workers that are the pods with certain labels. Importing this module imports lightkube."""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from lightkube import AsyncClient, ConfigError
from lightkube.config import client_adapter
from lightkube.resources.core_v1 import Pod

from kvrouter.discovery.roster import Roster
from kvrouter.fleet.entry import Entry, Role
from kvrouter.http.urls import host_and_port
from kvrouter.tls import with_usual_checks

log = logging.getLogger("kvrouter.discovery")

ROLE_LABEL = "kvrouter/role"
NODE_LABEL = "kvrouter/node"
P2P_PORT_LABEL = "kvrouter/p2p-port"
ZONE_LABEL = "topology.kubernetes.io/zone"
RETRY_SECONDS = 1.0
# A watch is begun afresh this often, which takes up a rotated token and ends a connection that is dead.
WATCH_SECONDS = 30.0
# The roster takes the whole list each time, so the events of this long go to it together.
BATCH_SECONDS = 0.1
# A page of the list is decoded on the event loop.
PODS_PER_PAGE = 100

_httpx = client_adapter.httpx  # type: ignore[attr-defined]  # httpx or httpx2, by lightkube's version
# Other errors can quote a credential: YAML's show the kubeconfig's line, and HTTP's a malformed header.
_QUOTABLE_ERRORS = (
    ConfigError,
    OSError,
    _httpx.HTTPStatusError,
    _httpx.NetworkError,
    _httpx.RemoteProtocolError,
    _httpx.TimeoutException,
)

_lightkube_context = client_adapter.verify_cluster


def _cluster_context(*args: Any, **options: Any) -> ssl.SSLContext:
    return with_usual_checks(_lightkube_context(*args, **options))


# lightkube takes no TLS context. It does take a transport, but then ignores the environment's proxy.
client_adapter.verify_cluster = _cluster_context


class Pods:
    def __init__(
        self, roster: Roster, labels: Sequence[str], role: Role, namespace: str | None, port: int
    ) -> None:
        self.loaded = asyncio.Event()
        self._roster = roster
        self._role = role
        self._namespace = namespace
        self._port = port
        self._labels: dict[str, Any] = dict(label.split("=") for label in labels)
        self._workers: dict[str, Entry] = {}  # by the pod's name
        self._changed = asyncio.Event()
        self._problem = ""

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow())
            tasks.create_task(self._publish_changes())

    async def _publish_changes(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                self._roster.list_from(f"pods {self._role}", self._workers.values())
            except Exception:
                # One odd error must not end discovery.
                log.exception("The pods could not be taken up")
            self.loaded.set()
            await asyncio.sleep(BATCH_SECONDS)

    async def _follow(self) -> None:
        while True:
            try:
                await self._list_and_watch()
            except Exception as error:
                # An expired watch comes here too. The workers stay as they were until the next list.
                self._report(error)
                self.loaded.set()
                await asyncio.sleep(RETRY_SECONDS)

    def _report(self, error: Exception) -> None:
        detail = "its text could quote a credential; if this lasts, check the kubeconfig"
        if isinstance(error, _QUOTABLE_ERRORS):
            detail = str(error) or "the API server does not answer"
        problem = f"{type(error).__name__}: {detail}"
        if problem != self._problem:
            log.warning("Pods cannot be watched: %s", problem)
        self._problem = problem

    async def _list_and_watch(self) -> None:
        client = await asyncio.to_thread(AsyncClient, namespace=self._namespace)
        try:
            async with asyncio.timeout(WATCH_SECONDS):
                version = await self._list(client)
            self._problem = ""
            with suppress(TimeoutError):
                async with asyncio.timeout(WATCH_SECONDS):
                    await self._watch(client, version)
        finally:
            await client.close()

    async def _list(self, client: AsyncClient) -> str:
        """Returns the version from which to watch."""
        listing = client.list(Pod, labels=self._labels, chunk_size=PODS_PER_PAGE)
        self._workers = {_name(pod): entry async for pod in listing if (entry := self._entry(pod))}
        self._changed.set()
        return listing.resourceVersion

    async def _watch(self, client: AsyncClient, version: str) -> None:
        async for event, pod in client.watch(Pod, labels=self._labels, resource_version=version):
            if event == "DELETED":
                self._update(_name(pod), None)
            elif event in ("ADDED", "MODIFIED"):
                self._update(_name(pod), self._entry(pod))
            else:
                raise ConnectionError(f"the watch ended with the event {event}")

    def _update(self, name: str, entry: Entry | None) -> None:
        if entry == self._workers.get(name):
            return
        if entry is None:
            del self._workers[name]
        else:
            self._workers[name] = entry
        self._changed.set()

    def _entry(self, pod: Any) -> Entry | None:
        meta = pod.metadata
        status = pod.status
        if not (status and status.podIP and status.phase == "Running"):
            return None
        labels = meta.labels or {}
        try:
            role = Role(labels.get(ROLE_LABEL, self._role).lower())
        except ValueError:
            log.warning(
                "The pod %s is left out: its label %s is none of %s", meta.name, ROLE_LABEL, ", ".join(Role)
            )
            return None
        p2p_port = labels.get(P2P_PORT_LABEL, "0")
        if not (p2p_port.isdecimal() and int(p2p_port) < 65536):
            log.warning("The pod %s shares no CPU tier: its label %s is no port", meta.name, P2P_PORT_LABEL)
            p2p_port = "0"
        ready = any(each.type == "Ready" and each.status == "True" for each in status.conditions or ())
        return Entry(
            f"http://{host_and_port(status.podIP, self._port)}",
            role,
            node=labels.get(NODE_LABEL) or pod.spec.nodeName or "",
            zone=labels.get(ZONE_LABEL, ""),
            p2p_port=int(p2p_port),
            draining=meta.deletionTimestamp is not None or not ready,
            labels=labels,
        )


def _name(pod: Any) -> str:
    return str(pod.metadata.name)
