"""The public port's routes."""

import asyncio
from collections.abc import Awaitable, Mapping

from kvrouter.api.guard import OperatorGuard
from kvrouter.api.keys import Keys
from kvrouter.api.probes import JSON, Page, Probes
from kvrouter.api.proxy import Proxy
from kvrouter.dispatch.answer import Answer
from kvrouter.fleet.registry import Registry
from kvrouter.http.errors import HttpError
from kvrouter.http.exchange import Exchange
from kvrouter.http.headers import RequestHead
from kvrouter.protocols.models import model_list
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.routes import find_route
from kvrouter.telemetry.observer import Observer

_PAGES = ("/health", "/ready", "/metrics", "/v1/models")
_MAX_ECHOED_PATH = 200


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

    def handle(self, exchange: Exchange) -> Awaitable[None]:
        route = find_route(exchange.head)
        if route and route.method == exchange.head.method:
            return self._proxy.forward(exchange, route.api)
        return self._answer_here(exchange)

    def refuse(self, exchange: Exchange, error: HttpError) -> None:
        _answer(exchange).fail(error)

    async def _answer_here(self, exchange: Exchange) -> None:
        head = exchange.head
        answer = _answer(exchange)
        try:
            self._authorize(head)
        except HttpError as error:
            answer.fail(error)
            # A stranger's path is text that nobody vouches for.
            self._observer.end(RequestHead(head.id, head.arrival), "", None, answer)
            return
        if head.path in _PAGES and head.method in (b"GET", b"HEAD"):
            status, kind, body = await self._page(head)
            answer.reply(status, [(b"content-type", kind.encode())], body)
        else:
            answer.fail(_no_route(head))

    def _authorize(self, head: RequestHead) -> None:
        """Raises HttpError."""
        if head.path == "/metrics":
            self._guard.check_metrics(head.named, public=True)
        elif head.path not in ("/health", "/ready"):
            self._keys.authenticate(head.headers)

    def _page(self, head: RequestHead) -> Awaitable[Page]:
        match head.path:
            case "/health":
                return self._probes.health()
            case "/ready":
                return self._probes.ready()
            case "/metrics":
                return self._probes.metrics(head.named)
        return self._models()

    async def _models(self) -> Page:
        await self._discovered.wait()
        entries = {name: model.entry for name, model in self._registry.models.items()}
        return 200, JSON, model_list(entries, self._aliases)


def _answer(exchange: Exchange) -> Answer:
    route = find_route(exchange.head)
    return Answer(exchange, route.api if route else ApiRequest)


def _no_route(head: RequestHead) -> HttpError:
    asked = f"{head.method.decode()} {head.path[:_MAX_ECHOED_PATH]}"
    route = find_route(head)
    if route or head.path in _PAGES:
        allowed = route.method if route else b"GET"
        return HttpError(405, f"Method Not Allowed: {asked}", headers=[(b"allow", allowed)])
    return HttpError(404, f"Not Found: {asked}")
