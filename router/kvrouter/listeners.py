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
        for listener in filter(None, (self.public, self.operator)):
            listener.close()

    def urls(self, secure: bool) -> list[str]:
        return [_url(self.public, secure), *([_url(self.operator, False)] if self.operator else [])]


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
    return [Listeners(listener, None if number else operator) for number, listener in enumerate(public)]


def _listen(host: str, port: int, flag: str, shared: bool = False) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        cause = (
            f"the port is in use (choose another with {flag})"
            if error.errno == errno.EADDRINUSE
            else error.strerror
        )
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
