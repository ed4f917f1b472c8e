"""Says in which place a worker's URL has its meaning: one host, one Kubernetes namespace, or everywhere."""

import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from urllib.parse import urlsplit

from kvrouter.index.identity import digest

RESOLVER_CONFIG = Path("/etc/resolv.conf")


@dataclass(frozen=True)
class Locality:
    """Where this router runs, which decides what a loopback address or a short name stands for."""

    host: str
    pod_domain: str  # such as shop.svc.cluster.local; empty outside Kubernetes

    @classmethod
    def here(cls) -> "Locality":
        # A pod's resolver names its namespace even where no service account is mounted.
        pod_domain = ""
        with suppress(OSError):
            if search := re.search(r"^search\s+(\S+\.svc\.\S+)", RESOLVER_CONFIG.read_text(), re.MULTILINE):
                pod_domain = search[1]
        return cls(socket.gethostname(), pod_domain)

    def scope(self, url: str) -> str:
        """A digest of the place in which this URL has its meaning. Empty if it means the same everywhere."""
        host = urlsplit(url).hostname or ""
        try:
            address = ip_address(host)
        except ValueError:
            on_this_host = host == "localhost"
            # Both `service` and `pod.service` are looked up in the router's own namespace.
            short = host.count(".") < 2
        else:
            on_this_host = address.is_loopback or address.is_unspecified
            short = False
        if on_this_host:
            return digest([self.host, self.pod_domain])
        if short and self.pod_domain:
            return digest([self.pod_domain])
        return ""
