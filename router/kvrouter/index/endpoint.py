"""Opens ZeroMQ sockets to a worker's event endpoints. ZeroMQ is given addresses, never names."""

from functools import cache
from typing import Any

import zmq

from kvrouter.hosts import Host

# A rank takes one, and another during a replay. ZeroMQ's own default is 1,023.
MAX_SOCKETS = 65_535


class Endpoint:
    def __init__(self, text: str) -> None:
        self.text = text
        host, _, self._port = text.removeprefix("tcp://").rpartition(":")
        self._host = Host(host.strip("[]"))
        self.has_name = text.startswith("tcp://") and bool(host) and not self._host.is_address

    async def resolve(self) -> list[str]:
        """As ZeroMQ is to be given it. IPv4 comes first, which is what vLLM binds. Raises OSError."""
        if not self.has_name:
            return [self.text]
        addresses = await self._host.addresses()
        v4 = [f"tcp://{address}:{self._port}" for address in addresses if ":" not in address]
        v6 = [f"tcp://[{address}]:{self._port}" for address in addresses if ":" in address]
        return v4 + v6


@cache
def context() -> "zmq.Context[Any]":
    """Not ZeroMQ's shared one, whose limit is fixed once anything has used it."""
    made: zmq.Context[Any] = zmq.Context()
    made.set(zmq.MAX_SOCKETS, min(MAX_SOCKETS, int(made.get(zmq.SOCKET_LIMIT))))
    made.setsockopt(zmq.LINGER, 0)
    return made


def connect(socket: zmq.Socket[Any], address: str, queued_batches: int) -> None:
    socket.rcvhwm = queued_batches
    socket.ipv6 = "[" in address
    # The stream has no heartbeat: without keepalives a vanished host is never reconnected.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 10
    socket.tcp_keepalive_intvl = 2
    socket.connect(address)
