"""Serves a router on its two ports."""

import asyncio
import errno
import logging
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from kvrouter.api.connection import ClientConnection
from kvrouter.config.settings import Settings
from kvrouter.errors import InputError
from kvrouter.router import Router

log = logging.getLogger("kvrouter")

# Longer than clients and load balancers keep an idle connection, so that they close it first.
KEEP_ALIVE_SECONDS = 120
BACKLOG = 4096


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings, secure: bool) -> None:
        """Raises InputError."""
        config = uvicorn.Config(
            app,
            http=ClientConnection,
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
            timeout_graceful_shutdown=settings.shutdown_grace_period_secs,
            ssl_certfile=settings.tls_cert_path if secure else None,
            ssl_keyfile=settings.tls_key_path if secure else None,
            ssl_keyfile_password="-",  # an encrypted key must fail, not prompt
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(
                f"cannot use --tls-cert-path and --tls-key-path: {error.strerror or error}"
            ) from None
        super().__init__(config)
        self._idle_seconds = settings.idle_timeout_secs

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                cast(ClientConnection, connection).check(now, self._idle_seconds)
        return await super().on_tick(counter)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Two servers share the process, so its signals are handled above them."""
        yield


@asynccontextmanager
async def serving(router: Router, settings: Settings) -> AsyncIterator[list[str]]:
    """Yields the public URL and the operator's. On leaving, open requests get time to finish."""
    public = _Server(router.public_app, settings, secure=True)
    servers = [(public, _listen(settings.host, settings.port, "--port"))]
    try:
        operator = _listen(settings.prometheus_host, settings.prometheus_port, "--prometheus-port")
        servers.append((_Server(router.operator_app, settings, secure=False), operator))
    except InputError as error:
        # A second router on one host should not fail over a port that nobody asked for.
        if settings.prometheus_port != Settings().prometheus_port:
            servers[0][1].close()
            raise
        log.warning("No operator's port: %s", error)
    async with router.running():
        tasks = [asyncio.create_task(server.serve([listener])) for server, listener in servers]
        try:
            yield [_url(listener, server.config.is_ssl) for server, listener in servers]
        finally:
            router.status.draining = True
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


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
