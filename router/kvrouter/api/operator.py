"""The operator's port."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrouter.api.admin import Admin
from kvrouter.api.errors import ApiError
from kvrouter.api.probes import JSON, Page, Probes
from kvrouter.telemetry.status import Status

_DASHBOARD = (
    ("/", "index.html", "text/html"),
    ("/dashboard.css", "dashboard.css", "text/css"),
    *((f"/{name}.js", f"{name}.js", "text/javascript") for name in ("dashboard", "metrics")),
)
_OWN_FILES_ONLY = {"content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


def operator_app(status: Status, probes: Probes, admin: Admin) -> Starlette:
    async def report(request: Request) -> Response:
        return json_response(status.report())

    def guarded(path: str, answer: Callable[[Request], Awaitable[object]], *methods: str) -> Route:
        async def endpoint(request: Request) -> Response:
            admin.authorize(request)
            return json_response(await answer(request))

        return Route(f"/admin/{path}", endpoint, methods=methods)

    routes = [
        guarded("workers", admin.workers, "GET", "POST", "DELETE"),
        guarded("requests", admin.requests, "GET"),
        guarded("requests/{id}", admin.request, "GET"),
        guarded("dry-run", admin.dry_run, "POST"),
        Route("/status", report),
        *(_page_route(path, page) for path, page in probes.pages.items()),
        *(_file_route(path, name, kind) for path, name, kind in _DASHBOARD),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refuse})


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON)


def _file_route(path: str, name: str, kind: str) -> Route:
    content = files("kvrouter.telemetry").joinpath("dashboard", name).read_bytes()
    return Route(path, Response(content, headers=_OWN_FILES_ONLY, media_type=kind), methods=["GET"])


def _page_route(path: str, page: Callable[[], Awaitable[Page]]) -> Route:
    async def endpoint(request: Request) -> Response:
        status, kind, body = await page()
        return Response(body, status, {"content-type": kind})

    return Route(path, endpoint)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = json_response({"error": ApiError(error.status_code, error.detail).detail()}, error.status_code)
    response.headers.update(error.headers or {})
    return response
