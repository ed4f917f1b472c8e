"""The one guard of all that shows or changes the fleet. No I/O."""

import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from kvrouter.api.keys import token
from kvrouter.config.addresses import is_loopback
from kvrouter.config.settings import Settings
from kvrouter.http.errors import HttpError


class OperatorGuard:
    def __init__(self, settings: Settings) -> None:
        self.public_host = settings.host
        self.operator_host = settings.prometheus_host
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self._admin_key = settings.admin_key
        self._has_keys = bool(settings.admin_key or settings.api_key) or settings.client_keys is not None

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        """For the operator's port. Raises HttpError."""
        if self._admin_key:
            given = token(headers.get(b"authorization", b""))
            if not hmac.compare_digest(given, self._admin_key.encode()):
                raise HttpError.unauthorized("Give --admin-key, as `Authorization: Bearer KEY`.")
        elif is_loopback(self.operator_host):
            _check_local(headers)
        else:
            raise HttpError(403, "Off loopback, the operator's port needs --admin-key.")

    def check_metrics(self, headers: Mapping[bytes, bytes], *, public: bool) -> None:
        """They name the workers and count all traffic, so they are open only if all else is."""
        if not self._has_keys:
            if is_loopback(self.public_host if public else self.operator_host):
                _check_local(headers)
        elif self._admin_key or not public:
            self.check(headers)
        else:
            raise HttpError.unauthorized("Read /metrics on the operator's port, or set --admin-key.")


def _check_local(headers: Mapping[bytes, bytes]) -> None:
    """A web page could otherwise make the operator's browser call, even under a name of the page's own."""
    own_origin = "http://" + headers.get(b"host", b"localhost").decode("latin-1")
    origin = headers.get(b"origin", b"").decode("latin-1")
    try:
        local = is_loopback(urlsplit(own_origin).hostname)
    except ValueError:
        local = False
    if not local or origin not in ("", own_origin):
        raise HttpError(403, "Without --admin-key, call this by a loopback address, from no other site.")
