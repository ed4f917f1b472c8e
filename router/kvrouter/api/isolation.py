"""Keeps a tenant's requests from all that other tenants have left on the workers."""

import asyncio
from hashlib import blake2b, sha256

import msgspec
from msgspec import Raw

from kvrouter.api.errors import ApiError
from kvrouter.config.settings import Settings
from kvrouter.dispatch.request_ids import belongs_to
from kvrouter.protocols.body import REMOVE, Body

_UNSALTED_ROUTES = ("/cohere/v2/chat", "/v2/embed")
# The fields that lead to content parts. A tool's schema or arguments are never among them.
_PROMPT_FIELDS = (
    *("messages", "input", "inputs", "content_parts", "query", "queries", "documents"),
    *("items", "state", "data_1", "data_2", "text_1", "text_2"),
)
_PART_FIELDS = ("content", "output")
# No API nests its parts deeper.
_MAX_PART_DEPTH = 8
_split_list = msgspec.json.Decoder(list[Raw]).decode


class Isolation:
    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._salted = settings.isolate_tenants
        self._several_tenants = settings.has_several_tenants

    async def confine(self, path: str, body: Body, tenant: str) -> Body:
        """Raises ApiError, or BodyError."""
        previous = body.get("previous_response_id")
        if previous is not None:
            check_owner(str(previous), tenant)
        changes: dict[str, object] = {}
        if "priority" in body.fields and not bytes(body.fields["priority"]).isdigit():
            changes["priority"] = REMOVE  # a negative one would lift it at the worker
        if self._salted and path not in _UNSALTED_ROUTES:
            changes["cache_salt"] = _scoped(msgspec.json.encode(body.get("cache_salt")), tenant)
        elif self._salted and self._several_tenants:
            raise ApiError(
                403, "This route cannot keep tenants' caches apart, so it needs --no-isolate-tenants."
            )
        if "features" in body.fields or _may_name_media(body.data):
            changes |= await asyncio.to_thread(_scoped_media, body, tenant)
        return Body(body.edited(changes)) if changes else body


def check_owner(response_id: str, tenant: str) -> None:
    """Raises ApiError: the same for another's response as for none."""
    if not belongs_to(response_id, tenant):
        raise ApiError(404, "No stored response has this id.", "response_id")


def _scoped(name: bytes, tenant: str) -> str:
    """Alike on every replica. No name of a client's own choice can make it equal another tenant's."""
    return blake2b(name, key=sha256(tenant.encode()).digest(), digest_size=16).hexdigest()


def _may_name_media(data: bytes) -> bool:
    # The letters of the key may be escaped.
    return b'"uuid"' in data or b"\\u006" in data or b"\\u007" in data


def _scoped_media(body: Body, tenant: str) -> dict[str, object]:
    """vLLM caches media under the name that a client gives, whatever the salt.

    Two tenants who both call an image "1" would be answered about the same one.
    """
    changes: dict[str, object] = {
        name: _scoped_parts(body.fields[name], tenant) for name in _PROMPT_FIELDS if name in body.fields
    }
    if isinstance(features := body.get("features"), dict) and isinstance(features.get("mm_hashes"), dict):
        for names in features["mm_hashes"].values():
            if isinstance(names, list):
                names[:] = [_scoped(msgspec.json.encode(name), tenant) for name in names]
        changes["features"] = features
    return changes


def _scoped_parts(value: Raw, tenant: str, depth: int = 0) -> object:
    data = bytes(value)
    if depth > _MAX_PART_DEPTH or not _may_name_media(data):
        return value
    if data.startswith(b"["):
        return [_scoped_parts(item, tenant, depth + 1) for item in _split_list(data)]
    if not data.startswith(b"{"):
        return value
    fields = Body(data).fields
    changes = {
        name: _scoped_parts(fields[name], tenant, depth + 1) for name in _PART_FIELDS if name in fields
    }
    if bytes(fields.get("uuid", b"")).startswith(b'"'):
        changes["uuid"] = _scoped(bytes(fields["uuid"]), tenant)
    return fields | changes
