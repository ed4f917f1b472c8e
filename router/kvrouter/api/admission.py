"""How much of the router each caller may hold. No I/O."""

import math
from dataclasses import dataclass

from msgspec import Struct

from kvrouter.config.settings import ClientKey, Settings
from kvrouter.http.errors import HttpError

# With no more open requests than this, a tenant is never over its share.
MIN_SHARE = 4


@dataclass(slots=True)
class Usage:
    """Of one tenant, or of all."""

    requests: int = 0
    held_bytes: int = 0


@dataclass(slots=True)
class KeyUsage:
    requests: int = 0
    paid_until: float = -math.inf

    def take_turn(self, key: ClientKey, now: float) -> None:
        """Raises HttpError. The rate may come as a burst of one second's worth."""
        if self.requests >= key.max_concurrent_requests:
            raise HttpError.busy(f"This key has its limit of {key.max_concurrent_requests} requests open.")
        if rate := key.requests_per_second:
            wait = self.paid_until - now - max(1 - 1 / rate, 0)
            if wait > 1e-9:
                raise HttpError.busy(f"This key is over its limit of {rate:g} requests a second.", wait)
            self.paid_until = max(self.paid_until, now) + 1 / rate


class Permit(Struct, gc=False):
    """What one request holds, until it is released."""

    total: Usage
    max_total_bytes: int
    max_tenant_bytes: int
    # These are as they were when it came, whatever a reload does.
    key: ClientKey | None = None
    key_usage: KeyUsage | None = None
    tenant: Usage | None = None
    over_share: bool = False
    held_bytes: int = 0

    def check_room(self, size: int) -> None:
        """Raises HttpError."""
        if self.held_bytes + size > self.max_tenant_bytes:
            # No retry could succeed.
            raise HttpError(413, f"The request body is over the limit of {self.max_tenant_bytes} bytes.")
        router_full = self.total.held_bytes + size > self.max_total_bytes
        if router_full or (self.tenant and self.tenant.held_bytes + size > self.max_tenant_bytes):
            raise HttpError.busy("The router holds too many request bytes.")

    def hold(self, size: int) -> None:
        """Raises HttpError."""
        self.check_room(size)
        self.held_bytes += size
        self.total.held_bytes += size
        if self.tenant:
            self.tenant.held_bytes += size


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.total = Usage()
        self._max_bytes = settings.max_open_bytes // settings.processes
        self._open_tenants: dict[str, Usage] = {}  # only those with requests
        self._key_usage: dict[str, KeyUsage] = {}
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """A tenant or a key that stays keeps its counts."""
        keys = settings.client_keys or []
        self._shared = settings.has_several_tenants
        self._key_usage = {
            each.key: self._key_usage[each.key] for each in keys if each.key in self._key_usage
        }

    def admit(self, key: ClientKey | None, now: float) -> Permit:
        """Raises HttpError."""
        permit = Permit(self.total, self._max_bytes, self._max_bytes)
        if key:
            self._admit_tenant(permit, key, now)
        self.total.requests += 1
        return permit

    def _admit_tenant(self, permit: Permit, key: ClientKey, now: float) -> None:
        key_usage = self._key_usage.setdefault(key.key, KeyUsage())
        key_usage.take_turn(key, now)
        tenant = self._open_tenants.setdefault(key.tenant, Usage())
        if self._shared:
            permit.max_tenant_bytes //= 2
            # A tenant that is alone leaves room too: what it has sent to workers cannot be taken back.
            share = self.total.requests / max(2, len(self._open_tenants))
            permit.over_share = tenant.requests >= MIN_SHARE and tenant.requests > share
        key_usage.requests += 1
        tenant.requests += 1
        permit.key = key
        permit.key_usage = key_usage
        permit.tenant = tenant

    def release(self, permit: Permit) -> None:
        self.total.held_bytes -= permit.held_bytes
        self.total.requests -= 1
        if permit.key and permit.key_usage and permit.tenant:
            permit.key_usage.requests -= 1
            permit.tenant.held_bytes -= permit.held_bytes
            permit.tenant.requests -= 1
            if not permit.tenant.requests:
                del self._open_tenants[permit.key.tenant]
