"""Serves a router on its two ports."""

import asyncio
import errno
import logging
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.types import ASGIApp

from kvrouter.config.settings import Settings
from kvrouter.errors import InputError
from kvrouter.router import Router

log = logging.getLogger("kvrouter")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_SECONDS = 30
BACKLOG = 4096


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            # The worker's own pass through.
            server_header=False,
            date_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Two servers share the process, so its signals are handled above them."""
        yield


@asynccontextmanager
async def serving(router: Router, settings: Settings) -> AsyncIterator[list[str]]:
    """Yields the public URL and the operator's. On leaving, open requests get time to finish."""
    listeners = [(router.public_app, _listen(settings.host, settings.port, "--port"))]
    try:
        operator = _listen(settings.prometheus_host, settings.prometheus_port, "--prometheus-port")
        listeners.append((router.operator_app, operator))
    except InputError as error:
        # A second router on one host should not fail over a port that nobody asked for.
        if settings.prometheus_port != Settings().prometheus_port:
            listeners[0][1].close()
            raise
        log.warning("No operator's port: %s", error)
    servers = [(_Server(app), listener) for app, listener in listeners]
    async with router.running():
        tasks = [asyncio.create_task(server.serve([listener])) for server, listener in servers]
        try:
            yield [_url(listener) for _, listener in servers]
        finally:
            for (server, _), task in zip(servers, tasks, strict=True):
                server.should_exit = True
                await task


def _listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        cause = (
            f"the port is in use (choose another with {flag})"
            if error.errno == errno.EADDRINUSE
            else error.strerror
        )
        raise InputError(f"cannot listen on {host}:{port}: {cause}") from None


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
