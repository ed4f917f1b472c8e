"""How an exchange with a server fails. No I/O."""


class UpstreamError(Exception):
    """The worker gave no whole reply."""


class ConnectError(UpstreamError):
    """Nothing was sent."""


class OutOfSockets(Exception):
    """The router's own shortage, for which no worker is to blame."""


class StaleConnection(UpstreamError):
    """A reused connection closed without a byte of reply, as when the worker had just given up on it."""
