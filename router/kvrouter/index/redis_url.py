"""Reads --redis-url. Its errors never quote it, since it may hold a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from kvrouter.errors import InputError

_NODE = r"(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?"
_URL = re.compile(
    rf"(?P<scheme>rediss?)(?:\+(?P<topology>sentinel|cluster))?://(?P<login>[^/?#]*@)?"
    rf"(?P<nodes>{_NODE}(?:,{_NODE})*)(?P<path>/[^?]*)?(?P<query>\?.*)?",
    re.IGNORECASE,
)
# By topology: the path, the default port and an example.
_FORMS = {
    "": (r"()(/\d*)?", 6379, "redis://host:6379/0"),
    "sentinel": (r"/([^/]+)(/\d*)?", 26379, "redis+sentinel://host1:26379,host2:26379/mymaster"),
    "cluster": (r"()(?:/0?)?()", 6379, "redis+cluster://host1:6379,host2:6379"),
}


@dataclass(frozen=True)
class RedisUrl:
    single: str = field(repr=False)  # of the first node, as redis-py reads it
    topology: str = ""
    nodes: tuple[tuple[str, int], ...] = ()
    service: str = ""


def read_redis_url(text: str) -> RedisUrl:
    """Raises InputError."""
    if re.fullmatch("unix://.+", text):
        return RedisUrl(text)
    url = _URL.fullmatch(text)
    topology = (url["topology"] or "").lower() if url else ""
    form, default_port, example = _FORMS[topology]
    path = re.fullmatch(form, url["path"] or "") if url else None
    if not (url and path) or ("," in url["nodes"] and not topology):
        raise InputError(f"--redis-url is not a Redis URL; write it like {example}")
    names, nodes = url["nodes"].split(","), []
    for name in names:
        host, port = name.rsplit(":", 1) if re.search(r":\d+$", name) else (name, default_port)
        if not 0 < int(port) < 65536:
            raise InputError(f"--redis-url has the port {port}, which is out of range")
        nodes.append((host.strip("[]"), int(port)))
    single = f"{url['scheme'].lower()}://{url['login'] or ''}{names[0]}{path[2] or ''}{url['query'] or ''}"
    return RedisUrl(single, topology, tuple(nodes), unquote(path[1]))
