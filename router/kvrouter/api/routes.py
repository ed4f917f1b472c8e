"""The public port's routes."""

import asyncio
import re
from collections.abc import Awaitable, Mapping

import msgspec

from kvrouter.api.admission import Admission
from kvrouter.api.calls import COMPLETION_ROUTES, FORM_ROUTES, REALTIME
from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.exchange import Exchange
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
_OPEN_ROUTES = ("/health", "/ready")


class PublicRoutes:
    def __init__(
        self,
        proxy: Proxy,
        admission: Admission,
        registry: Registry,
        discovered: asyncio.Event,
        probes: Probes,
        observer: Observer,
        aliases: Mapping[str, str],
    ) -> None:
        self._proxy, self._admission, self._registry = proxy, admission, registry
        self._discovered, self._observer, self._aliases = discovered, observer, aliases
        self._pages = {**probes.pages, "/v1/models": self._models}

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
        path, method = exchange.path, exchange.method.decode()
        try:
            if path not in _OPEN_ROUTES:
                self._admission.authenticate(exchange.headers)
        except ApiError as error:
            self._observer.end(exchange.id, "", "", error.status, exchange.arrival, None, exchange)
            return send_error(exchange, error)
        if path in self._pages and method in ("GET", "HEAD"):
            status, kind, body = await self._pages[path]()
            return exchange.reply(status, [(b"content-type", kind.encode())], body)
        if path in self._pages or path in FORWARDED_ROUTES or stored:
            allowed = [(b"allow", b"GET" if path in self._pages or (stored and not stored[2]) else b"POST")]
            return send_error(
                exchange, ApiError(405, f"Method Not Allowed: {method} {path}", headers=allowed)
            )
        return send_error(exchange, ApiError(404, f"Not Found: {method} {path[:200]}"))

    async def _models(self) -> Page:
        await self._discovered.wait()
        models = self._registry.models
        entries = [model.entry for model in models.values()]
        entries += [
            models[name].entry | {"id": alias} for alias, name in self._aliases.items() if name in models
        ]
        return 200, JSON, msgspec.json.encode({"object": "list", "data": entries})
