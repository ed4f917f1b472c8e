"""The sockets that the router listens on."""

import errno
import logging
import socket
from dataclasses import dataclass

from kvrouter.config.settings import Settings
from kvrouter.errors import InputError

log = logging.getLogger("kvrouter")

BACKLOG = 4096


@dataclass(frozen=True)
class Listeners:
    public: socket.socket
    operator: socket.socket | None

    def close(self) -> None:
        self.public.close()
        if self.operator:
            self.operator.close()

    def urls(self, secure: bool) -> list[str]:
        scheme = "https" if secure else "http"
        urls = [_url(scheme, self.public)]
        if self.operator:
            urls.append(_url("http", self.operator))
        return urls


def listen(settings: Settings) -> list[Listeners]:
    """For each process. Raises InputError."""
    public = [_listen(settings.host, settings.port, "--port")]
    if settings.processes > 1:
        # Bound alone first, or it could join another router's sockets unnoticed.
        with public.pop() as alone:
            port = alone.getsockname()[1]
        public = [_listen(settings.host, port, "--port", shared=True) for _ in range(settings.processes)]
    operator = None
    try:
        operator = _listen(settings.prometheus_host, settings.prometheus_port, "--prometheus-port")
    except InputError as error:
        # A second router on one host should not fail over a port that nobody asked for.
        if settings.prometheus_port != Settings().prometheus_port:
            for listener in public:
                listener.close()
            raise
        log.warning("No operator's port: %s", error)
    # Only the first process serves the operator.
    first, *others = public
    return [Listeners(first, operator), *(Listeners(listener, None) for listener in others)]


def _listen(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        cause = error.strerror
        if error.errno == errno.EADDRINUSE:
            cause = f"the port is in use (choose another with {flag})"
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None


def _url(scheme: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"
