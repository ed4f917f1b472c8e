"""Which headers cross the router."""

import os
from binascii import hexlify

from kvrouter.fleet.upstream import Headers
from kvrouter.fleet.worker import Worker

_HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    }
)
# A client could pair its request with another's by the id, or overrule placement by the rank.
_ROUTER_OWNED = _HOP_BY_HOP | {
    b"host",
    b"content-length",
    b"content-encoding",
    b"expect",
    b"x-request-id",
    b"x-data-parallel-rank",
}


_ROUTER_OWNED_IF_READ = _ROUTER_OWNED | {b"accept-encoding"}
_NOT_FOR_CLIENT = _HOP_BY_HOP | {b"content-length", b"x-request-id"}


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    kept = [header for header in headers if header[0] not in dropped]
    for name, value in headers:
        if name == b"connection" and value not in (b"keep-alive", b"close"):
            named = {token.strip() for token in value.lower().split(b",")}
            kept = [header for header in kept if header[0] not in named]
    return kept


def for_client(headers: Headers) -> tuple[Headers, bytes]:
    """Also the type of the content, if it can be read as it is."""
    values = dict(headers)
    kind = b"" if b"content-encoding" in values else values.get(b"content-type", b"")
    return _end_to_end(headers, _NOT_FOR_CLIENT), kind


def new_request_id(worker: Worker) -> bytes:
    """A stored response's id is made of this, so any replica can tell from it which worker to ask."""
    return worker.tag + hexlify(os.urandom(16))


def for_worker(headers: Headers, request_id: bytes, *, readable_reply: bool) -> bytes:
    """Header lines for one attempt. A reply that we must read is not compressed."""
    kept = _end_to_end(headers, _ROUTER_OWNED_IF_READ if readable_reply else _ROUTER_OWNED)
    return b"%bx-request-id: %b\r\n" % (lines(kept), request_id)


def lines(headers: Headers) -> bytes:
    return b"".join(map(b"%b: %b\r\n".__mod__, headers))


def find(headers: Headers, name: bytes) -> bytes:
    for header in headers:
        if header[0] == name:
            return header[1]
    return b""
