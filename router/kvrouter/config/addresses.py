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
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https", DNS_SCHEME) and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if valid and re.fullmatch(r"[\d.]+|.*:.*", parts.hostname or ""):
        valid = _is_address(parts.hostname or "")
    if not valid or parts.query or parts.fragment or not re.fullmatch(r"[!-~]*", parts.netloc + parts.path):
        raise InputError(f"{place} is not a worker URL; write it like http://host:8000")
    # OpenAI clients' base URLs end in /v1, so that is what people paste.
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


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
