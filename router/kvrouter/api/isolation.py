"""Keeps a tenant's requests from all that other tenants have left on the workers."""

from functools import partial
from hashlib import blake2b, sha256

from kvrouter.config.settings import Settings
from kvrouter.dispatch.request_ids import belongs_to
from kvrouter.http.errors import HttpError
from kvrouter.protocols.request import ApiRequest
from kvrouter.turns import off_loop_if_large


class Isolation:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._salted = settings.isolate_tenants
        self._several_tenants = settings.has_several_tenants

    async def confine(self, request: ApiRequest, tenant: str) -> None:
        """Raises HttpError, or BodyError."""
        if request.stored_response is not None and not belongs_to(request.stored_response, tenant):
            raise HttpError(404, "No stored response has this id.", "response_id")
        if self._salted and self._several_tenants and not request.takes_salt:
            raise HttpError(
                403, "This route cannot keep tenants' caches apart: it needs --no-isolate-tenants."
            )
        scope = partial(_scoped, tenant)
        salted = self._salted and request.takes_salt
        confine = partial(request.confine, scope, salted=salted)
        await off_loop_if_large(request.size, confine, or_if=lambda: request.may_name_media)


def _scoped(tenant: str, name: bytes) -> str:
    """Alike on every replica. No name of a client's own choice can make it equal another tenant's."""
    return blake2b(name, key=sha256(tenant.encode()).digest(), digest_size=16).hexdigest()
