"""Which headers cross the router."""

from kvrouter.http.headers import Headers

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
    kept = []
    for header in headers:
        if header[0] not in dropped:
            kept.append(header)
        elif header[0] == b"connection" and header[1] not in (b"keep-alive", b"close"):
            tokens = b",".join(value for name, value in headers if name == b"connection").lower().split(b",")
            dropped |= set(map(bytes.strip, tokens))
            return [header for header in headers if header[0] not in dropped]
    return kept


def for_client(headers: Headers) -> tuple[Headers, bytes]:
    """Also the type of the content, if it can be read as it is."""
    values = dict(headers)
    kind = b"" if b"content-encoding" in values else values.get(b"content-type", b"")
    return _end_to_end(headers, _NOT_FOR_CLIENT), kind


def for_worker(headers: Headers, request_id: str, *, readable_reply: bool) -> bytes:
    """Header lines for one attempt. A reply that we must read is not compressed."""
    kept = _end_to_end(headers, _ROUTER_OWNED_IF_READ if readable_reply else _ROUTER_OWNED)
    return b"%bx-request-id: %b\r\n" % (lines(kept), request_id.encode())


def lines(headers: Headers) -> bytes:
    return b"".join(map(b"%b: %b\r\n".__mod__, headers))


def find(headers: Headers, name: bytes) -> bytes:
    for header in headers:
        if header[0] == name:
            return header[1]
    return b""
