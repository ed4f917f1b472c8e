"""The admin API: adds, changes, drains and removes workers."""

import hmac
from ipaddress import ip_address

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from kvrouter.config.load import DNS_SCHEME, worker_url
from kvrouter.config.settings import Settings
from kvrouter.discovery.sources import Discovery
from kvrouter.errors import InputError

MAX_BODY_BYTES = 64 << 10


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class Admin:
    def __init__(self, settings: Settings, discovery: Discovery) -> None:
        self._settings, self._discovery = settings, discovery

    def authorize(self, request: Request) -> None:
        """Raises HTTPException."""
        if key := self._settings.admin_key:
            if not hmac.compare_digest(
                request.headers.get("authorization", "").encode(), f"Bearer {key}".encode()
            ):
                raise HTTPException(401, "Give --admin-key, as `Authorization: Bearer KEY`.")
        elif not is_loopback(self._settings.prometheus_host):
            raise HTTPException(403, "Off loopback, the admin API needs --admin-key.")
        # A web page could otherwise make the operator's browser call it.
        elif not is_loopback(request.url.hostname) or request.headers.get("origin") not in (
            None,
            str(request.base_url)[:-1],
        ):
            raise HTTPException(
                403, "Without --admin-key, call the admin API by a loopback address, from no other site."
            )

    async def workers(self, request: Request) -> dict[str, object]:
        """Raises HTTPException."""
        roster, shared = self._discovery.roster, self._discovery.shared
        if request.method in ("POST", "DELETE"):
            if self._settings.processes > 1 and not shared:
                raise HTTPException(409, "With --processes, changes to the fleet need --redis-url.")
            try:
                await self._change(request)
            except (InputError, msgspec.DecodeError) as error:
                raise HTTPException(400, str(error)) from None
        return {"workers": list(roster.wanted.values()), "shared": bool(shared and await shared.sync())}

    async def _change(self, request: Request) -> None:
        roster = self._discovery.roster
        if request.method == "DELETE":
            if (url := worker_url(request.query_params.get("url", ""))) not in roster.wanted:
                raise HTTPException(404, f"{url} is not a worker.")
            return roster.remove(url)
        fields = msgspec.json.decode(await read_body(request, MAX_BODY_BYTES), type=dict[str, object])
        if (url := worker_url(str(fields.pop("url", "")))).startswith(DNS_SCHEME):
            raise InputError("a DNS name goes in the config file")
        return roster.put(url, fields)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise HTTPException(413, f"The request body is over the limit of {limit} bytes.")
    return bytes(body)
