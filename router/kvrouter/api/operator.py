"""The operator's port."""

from collections.abc import Awaitable, Callable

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


def operator_app(status: Status, probes: Probes, admin: Admin) -> Starlette:
    async def report(request: Request) -> Response:
        return json_response(status.report())

    async def workers(request: Request) -> Response:
        admin.authorize(request)
        return json_response(await admin.workers(request))

    routes = [
        Route("/admin/workers", workers, methods=["GET", "POST", "DELETE"]),
        Route("/status", report),
        *(_page_route(path, page) for path, page in probes.pages.items()),
    ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refuse})


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON)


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
