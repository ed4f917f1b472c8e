"""The parts of a body by which one client's request could meet another's on a worker."""

from collections.abc import Callable

import msgspec
from msgspec import Raw

from kvrouter.protocols.body import REMOVE, Body

# Turns the JSON of a name that a client chose into a name of its tenant's own.
Scope = Callable[[bytes], str]

# The fields that lead to content parts. A tool's schema or arguments are never among them.
_PROMPT_FIELDS = (
    *("messages", "input", "inputs", "content_parts", "query", "queries", "documents"),
    *("items", "state", "data_1", "data_2", "text_1", "text_2"),
)
_PART_FIELDS = ("content", "output")
# No API nests its parts deeper.
_MAX_PART_DEPTH = 8
_split_list = msgspec.json.Decoder(list[Raw]).decode


def may_name_media(body: Body) -> bool:
    """If so, `confined` has to walk through the whole prompt."""
    return "features" in body.fields or _may_have_uuid(body.data)


def confined(body: Body, scope: Scope, *, salted: bool) -> Body:
    """Raises BodyError."""
    changes: dict[str, object] = {}
    if "priority" in body.fields and not bytes(body.fields["priority"]).isdigit():
        changes["priority"] = REMOVE  # a negative one would lift it at the worker
    if salted:
        changes["cache_salt"] = scope(msgspec.json.encode(body.get("cache_salt")))
    if may_name_media(body):
        changes |= _scoped_media(body, scope)
    return Body(body.edited(changes)) if changes else body


def _may_have_uuid(data: bytes) -> bool:
    # The letters of the key may be escaped.
    return b'"uuid"' in data or b"\\u006" in data or b"\\u007" in data


def _scoped_media(body: Body, scope: Scope) -> dict[str, object]:
    """vLLM caches media under the name that a client gives, whatever the salt.

    Two tenants who both call an image "1" would be answered about the same one.
    """
    changes = {
        name: _scoped_parts(body.fields[name], scope) for name in _PROMPT_FIELDS if name in body.fields
    }
    features = body.get("features")
    if isinstance(features, dict) and isinstance(features.get("mm_hashes"), dict):
        for names in features["mm_hashes"].values():
            if isinstance(names, list):
                names[:] = [scope(msgspec.json.encode(name)) for name in names]
        changes["features"] = features
    return changes


def _scoped_parts(value: Raw, scope: Scope, depth: int = 0) -> object:
    data = bytes(value)
    if depth > _MAX_PART_DEPTH or not _may_have_uuid(data):
        return value
    if data.startswith(b"["):
        return [_scoped_parts(item, scope, depth + 1) for item in _split_list(data)]
    if not data.startswith(b"{"):
        return value
    fields = Body(data).fields
    changes = {name: _scoped_parts(fields[name], scope, depth + 1) for name in _PART_FIELDS if name in fields}
    if bytes(fields.get("uuid", b"")).startswith(b'"'):
        changes["uuid"] = scope(bytes(fields["uuid"]))
    return fields | changes
