"""The public port's routes."""

import asyncio
import re
from collections.abc import Awaitable, Mapping

import msgspec

from kvrouter.api.calls import COMPLETION_ROUTES, FORM_ROUTES, REALTIME
from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.exchange import Exchange
from kvrouter.api.guard import OperatorGuard
from kvrouter.api.keys import Keys
from kvrouter.api.probes import JSON, Page, Probes
from kvrouter.api.proxy import Proxy
from kvrouter.fleet.registry import Registry
from kvrouter.telemetry.observer import Observer

# A list of what may pass, because a worker's admin routes sit among these, some even under /v1.
FORWARDED_ROUTES = (
    *COMPLETION_ROUTES,
    *FORM_ROUTES,
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/cohere/v2/chat",
    "/inference/v1/generate",
    "/v1/embeddings",
    "/v2/embed",
    "/pooling",
    "/classify",
    "/score",
    "/v1/score",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/generative_scoring",
    "/v1/decisions",
    "/v1/systemone",
    "/invocations",
    "/tokenize",
    "/detokenize",
)
_STORED_RESPONSE = re.compile(r"/v1/responses/([A-Za-z0-9_-][A-Za-z0-9_.-]{0,255})(/cancel)?")
_PAGES = ("/health", "/ready", "/metrics", "/v1/models")


class PublicRoutes:
    def __init__(
        self,
        proxy: Proxy,
        keys: Keys,
        guard: OperatorGuard,
        registry: Registry,
        discovered: asyncio.Event,
        probes: Probes,
        observer: Observer,
        aliases: Mapping[str, str],
    ) -> None:
        self._proxy = proxy
        self._keys = keys
        self._guard = guard
        self._registry = registry
        self._discovered = discovered
        self._probes = probes
        self._observer = observer
        self._aliases = aliases

    def __call__(self, exchange: Exchange) -> Awaitable[None]:
        if exchange.method == b"POST" and exchange.path in FORWARDED_ROUTES:
            return self._proxy.forward(exchange)
        upgrade = exchange.named.get(b"upgrade", b"").lower()
        if (exchange.method, exchange.path, upgrade) == (b"GET", REALTIME, b"websocket"):
            return self._proxy.forward(exchange)
        stored = _STORED_RESPONSE.fullmatch(exchange.path)
        if stored and exchange.method == (b"POST" if stored[2] else b"GET"):
            return self._proxy.forward(exchange, stored[1])
        return self._answer_here(exchange, stored)

    async def _answer_here(self, exchange: Exchange, stored: re.Match[str] | None) -> None:
        path = exchange.path
        method = exchange.method.decode()
        try:
            self._authorize(exchange)
        except ApiError as error:
            self._observer.end(exchange.id, "", "", error.status, exchange.arrival, None, exchange)
            return send_error(exchange, error)
        if path in _PAGES and method in ("GET", "HEAD"):
            status, kind, body = await self._page(exchange)
            return exchange.reply(status, [(b"content-type", kind.encode())], body)
        if path in _PAGES or path in FORWARDED_ROUTES or stored:
            allowed = [(b"allow", b"GET" if path in _PAGES or (stored and not stored[2]) else b"POST")]
            return send_error(
                exchange, ApiError(405, f"Method Not Allowed: {method} {path}", headers=allowed)
            )
        return send_error(exchange, ApiError(404, f"Not Found: {method} {path[:200]}"))

    def _authorize(self, exchange: Exchange) -> None:
        """Raises ApiError."""
        if exchange.path == "/metrics":
            self._guard.check_metrics(exchange.named, public=True)
        elif exchange.path not in ("/health", "/ready"):
            self._keys.authenticate(exchange.headers)

    def _page(self, exchange: Exchange) -> Awaitable[Page]:
        match exchange.path:
            case "/health":
                return self._probes.health()
            case "/ready":
                return self._probes.ready()
            case "/metrics":
                return self._probes.metrics(exchange.named)
        return self._models()

    async def _models(self) -> Page:
        await self._discovered.wait()
        models = self._registry.models
        entries = [model.entry for model in models.values()]
        entries += [
            models[name].entry | {"id": alias} for alias, name in self._aliases.items() if name in models
        ]
        return 200, JSON, msgspec.json.encode({"object": "list", "data": entries})
