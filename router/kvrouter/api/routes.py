"""The two applications: the public one for clients, and the operator's."""

import asyncio

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrouter.api.admission import Admission
from kvrouter.api.calls import COMPLETION_ROUTES, FORM_ROUTES
from kvrouter.api.errors import ApiError, send_error
from kvrouter.api.proxy import Proxy
from kvrouter.dispatch.relay import Client
from kvrouter.fleet.registry import Registry
from kvrouter.telemetry.metrics import Metrics
from kvrouter.telemetry.status import Status

# A list of what may pass, because a worker's admin routes sit among these, some even under /v1.
FORWARDED_ROUTES = (
    *COMPLETION_ROUTES,
    *FORM_ROUTES,
    "/v1/chat/completions/batch",
    "/v1/responses",
    "/v1/responses/{response_id}/cancel",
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


def public_app(
    proxy: Proxy,
    admission: Admission,
    registry: Registry,
    discovered: asyncio.Event,
    status: Status,
    metrics: Metrics,
) -> ASGIApp:
    async def models(request: Request) -> Response:
        await discovered.wait()
        return _json({"object": "list", "data": [model.entry for model in registry.models.values()]})

    stored_response = Route("/v1/responses/{response_id}", proxy, methods=["GET"])
    stored_response.methods = {"GET"}  # Starlette adds HEAD, which vLLM does not serve
    forwarded = [Route(path, proxy, methods=["POST"]) for path in FORWARDED_ROUTES]
    routed = _app([*forwarded, stored_response, Route("/v1/models", models), *_probes(status, metrics)])

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Starlette's middleware would add a tenth to the CPU time of a small request.
        if scope["method"] == "POST" and scope["path"] in COMPLETION_ROUTES:
            return await proxy(scope, receive, send)
        try:
            if scope["path"] not in ("/health", "/ready"):
                admission.authenticate(scope["headers"])
        except ApiError as error:
            metrics.count_request("", error.status, None, 0.0)
            return await send_error(Client(send), error)
        return await routed(scope, receive, send)

    return app


def operator_app(status: Status, metrics: Metrics) -> Starlette:
    async def report(request: Request) -> Response:
        return _json(status.report())

    return _app([Route("/status", report), *_probes(status, metrics)])


def _probes(status: Status, metrics: Metrics) -> list[Route]:
    async def health(request: Request) -> Response:
        return _json({"status": "ok"})

    async def ready(request: Request) -> Response:
        reason = status.not_ready()
        return _json({"status": "ready"}) if reason is None else _error(ApiError(503, reason))

    async def exposition(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), headers={"content-type": CONTENT_TYPE_LATEST})

    return [Route("/health", health), Route("/ready", ready), Route("/metrics", exposition)]


def _app(routes: list[Route]) -> Starlette:
    async def no_route(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        response = _error(
            ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
        )
        response.headers.update(error.headers or {})
        return response

    app = Starlette(routes=routes, exception_handlers={HTTPException: no_route})
    app.router.redirect_slashes = False
    return app


def _json(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _error(error: ApiError) -> Response:
    return _json({"error": error.detail()}, error.status)
