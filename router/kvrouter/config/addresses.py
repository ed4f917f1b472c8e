"""Workers' URLs, as people write them."""

import re
from ipaddress import ip_address
from urllib.parse import urlsplit

from kvrouter.errors import InputError

DNS_SCHEME = "dns+http"


def worker_url(text: str, place: str = "url") -> str:
    """In its one spelling. Raises InputError, which does not quote it: it may hold a key."""
    if "@" in text:
        raise InputError(f"{place} cannot hold credentials; give the workers' key with --api-key")
    if not _is_worker_url(text.strip()):
        raise InputError(f"{place} is not a worker URL; write it like http://host:8000")
    parts = urlsplit(text.strip())
    # OpenAI clients' base URLs end in /v1, so that is what people paste.
    path = parts.path.rstrip("/").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc.lower()}{path}"


def _is_worker_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError:
        return False
    if parts.scheme not in ("http", "https", DNS_SCHEME) or not parts.hostname or port == 0:
        return False
    if parts.query or parts.fragment:
        return False
    looks_like_address = re.fullmatch(r"[\d.]+|.*:.*", parts.hostname)
    if looks_like_address and not _is_address(parts.hostname):
        return False
    return bool(re.fullmatch(r"[!-~]*", parts.netloc + parts.path))


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_address(host: str) -> bool:
    try:
        return bool(ip_address(host))
    except ValueError:
        return False
