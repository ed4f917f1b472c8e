"""Who may come in, and how much of the router each may hold. No I/O."""

import math
from dataclasses import dataclass
from hashlib import blake2b, sha256

from msgspec import Struct

from kvrouter.api.errors import ApiError
from kvrouter.config.settings import ClientKey, Settings
from kvrouter.fleet.upstream import Headers

# With no more open requests than this, a tenant is never over its share.
MIN_SHARE = 4

_CREDENTIALS = (b"authorization", b"x-api-key")
# The worker's own priority would lift a request there.
_NOT_FORWARDED = (*_CREDENTIALS, b"x-vllm-priority")


@dataclass(slots=True)
class Usage:
    """Of one tenant, or of all."""

    max_bytes: int
    requests: int = 0
    held_bytes: int = 0


class Key:
    def __init__(self, settings: ClientKey, tenant: Usage) -> None:
        self.settings, self.tenant = settings, tenant
        self.requests = 0
        self._paid_until = -math.inf

    def take_turn(self, now: float) -> None:
        """Raises ApiError. The rate may come as a burst of one second's worth."""
        if self.requests >= (most := self.settings.max_concurrent_requests):
            raise ApiError.busy(f"This key has its limit of {most} requests open.")
        if rate := self.settings.requests_per_second:
            if (wait := self._paid_until - now - max(1 - 1 / rate, 0)) > 1e-9:
                raise ApiError.busy(f"This key is over its limit of {rate:g} requests a second.", wait)
            self._paid_until = max(self._paid_until, now) + 1 / rate


class Visit(Struct, gc=False):
    """What one request holds, until `close`."""

    total: Usage
    key: Key | None = None
    tenant: Usage | None = None  # the key's when it came: a reload may give the key another
    over_share: bool = False
    held_bytes: int = 0

    def check_room(self, size: int) -> None:
        total, own = self.total, self.tenant
        if total.held_bytes + size > total.max_bytes or (own and own.held_bytes + size > own.max_bytes):
            raise ApiError.busy("The router holds too many request bytes.")

    def hold(self, size: int) -> None:
        """Raises ApiError."""
        self.check_room(size)
        self.held_bytes += size
        self.total.held_bytes += size
        if self.tenant:
            self.tenant.held_bytes += size

    def close(self) -> None:
        self.total.held_bytes -= self.held_bytes
        self.total.requests -= 1
        if self.key and self.tenant:
            self.tenant.held_bytes -= self.held_bytes
            self.tenant.requests -= 1
            self.key.requests -= 1


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.total = Usage(settings.max_open_bytes // settings.processes)
        self.tenants: dict[str, Usage] = {}
        self._keys: dict[bytes, Key] = {}
        self.configure(settings)
        self._worker_key = (
            [(b"authorization", f"Bearer {settings.api_key}".encode())] if settings.api_key else []
        )

    def configure(self, settings: Settings) -> None:
        """A tenant or a key that stays keeps its counts."""
        self._isolated = settings.isolate_tenants
        self.tenants = {key.tenant: self.tenants.get(key.tenant, Usage(0)) for key in settings.client_keys}
        for tenant in self.tenants.values():
            tenant.max_bytes = self.total.max_bytes // min(len(self.tenants), 2)
        before, self._keys = self._keys, {}
        for given in settings.client_keys:
            # Looked up by digest, so that the time taken tells nothing of a key.
            digest, tenant = _digest(given.key.encode()), self.tenants[given.tenant]
            key = self._keys[digest] = before.get(digest) or Key(given, tenant)
            key.settings, key.tenant = given, tenant

    def authenticate(self, headers: Headers) -> Key | None:
        """None if the router has no client keys. Raises ApiError."""
        if not self._keys:
            return None
        for name, value in headers:
            if name in _CREDENTIALS:
                scheme, _, token = value.partition(b" ")
                if key := self._keys.get(_digest(token.strip() if scheme.lower() == b"bearer" else value)):
                    return key
        challenge = [(b"www-authenticate", b"Bearer")]
        raise ApiError(401, "Give a valid API key, as `Authorization: Bearer KEY`.", headers=challenge)

    def admit(self, headers: Headers, now: float) -> Visit:
        """Raises ApiError."""
        if (key := self.authenticate(headers)) is None:
            self.total.requests += 1
            return Visit(self.total)
        key.take_turn(now)
        over_share = False
        if len(self.tenants) > 1 and (own := key.tenant.requests) >= MIN_SHARE:
            # A tenant that is alone leaves room too: what it has sent to workers cannot be taken back.
            over_share = own > self.total.requests / max(
                2, sum(each.requests > 0 for each in self.tenants.values())
            )
        for counted in (self.total, key.tenant, key):
            counted.requests += 1
        return Visit(self.total, key, key.tenant, over_share)

    def forwarded(self, headers: Headers) -> Headers:
        """An authenticated client's key stays here, and the workers' own goes in its place."""
        return [header for header in headers if header[0] not in _NOT_FORWARDED] + self._worker_key

    def cache_salt(self, key: Key, own_salt: bytes) -> str | None:
        """Alike on every replica. No salt of a client's own can make it equal another tenant's."""
        if not self._isolated:
            return None
        return blake2b(own_salt, key=_digest(key.settings.tenant.encode()), digest_size=16).hexdigest()


def _digest(secret: bytes) -> bytes:
    return sha256(secret).digest()
