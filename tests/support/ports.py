"""Ports for servers that bind them later."""

import random
import socket
from contextlib import suppress

# Below the range from which the kernel gives ports to connections, which could take one in the meantime.
_CANDIDATES = iter(random.SystemRandom().sample(range(10_000, 29_000), 19_000))


def free_port():
    for port in _CANDIDATES:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("no port is free")
