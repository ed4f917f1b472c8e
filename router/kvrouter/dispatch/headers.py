"""Which headers cross the router."""

import os

from kvrouter.dispatch.upstream import Headers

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


def _end_to_end(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    for name, value in headers:
        if name == b"connection" and value not in (b"keep-alive", b"close"):
            dropped = dropped | {token.strip() for token in value.lower().split(b",")}
    return [header for header in headers if header[0] not in dropped]


def for_client(headers: Headers) -> Headers:
    return _end_to_end(headers, _HOP_BY_HOP)


def for_worker(headers: Headers, *, readable_reply: bool) -> bytes:
    """Header lines for one attempt, under a new request id. A reply that we must read is not compressed."""
    dropped = _ROUTER_OWNED | {b"accept-encoding"} if readable_reply else _ROUTER_OWNED
    lines = [b"%b: %b\r\n" % header for header in _end_to_end(headers, dropped)]
    return b"%bx-request-id: %b\r\n" % (b"".join(lines), os.urandom(16).hex().encode())


def find(headers: Headers, name: bytes) -> bytes:
    for header in headers:
        if header[0] == name:
            return header[1]
    return b""
