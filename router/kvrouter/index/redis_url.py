"""Reads --redis-url. Its errors never quote it, since it may hold a password."""

import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kvrouter.errors import InputError

ENCODING_HINT = "In a password, write / ? # @ & + and % as %2F %3F %23 %40 %26 %2B and %25."

_NODE = r"(?:[a-z\d_.-]+|\[[\da-f:]+\])(?::\d{1,5})?"
_LOGIN = r"(?:(?P<login>[^/?#]*)@)?"
_QUERY = r"(?P<query>\?(?:\w+=[^&#]*(?:&|\Z))*)?"
_URL = re.compile(
    rf"(?P<scheme>rediss?)(?:\+(?P<topology>sentinel|cluster))?://{_LOGIN}"
    rf"(?P<nodes>{_NODE}(?:,{_NODE})*)(?P<path>/[^?]*)?{_QUERY}",
    re.IGNORECASE | re.ASCII,
)
# After a login, an @ in the path would be the end of a password that has a slash in it.
_UNIX_URL = re.compile(rf"unix://{_LOGIN}(?:localhost)?(?P<path>/(?(login)[^?#@]|[^?#])+){_QUERY}")
# By topology: the path, the default port and an example.
_FORMS = {
    "": (r"()(/\d*)?", 6379, "redis://host:6379/0"),
    "sentinel": (r"/([^/@]+)(/\d*)?", 26379, "redis+sentinel://host1:26379,host2:26379/mymaster"),
    "cluster": (r"()(?:/0?)?()", 6379, "redis+cluster://host1:6379,host2:6379"),
}


@dataclass(frozen=True)
class RedisUrl:
    single: str = field(repr=False)  # of the first node, as redis-py reads it
    topology: str = ""
    nodes: tuple[tuple[str, int], ...] = ()
    service: str = ""

    @property
    def options_may_be_secret(self) -> bool:
        """What looks like an option may be the rest of a password that has a ? or an & in it."""
        query = self.single.partition("?")[2]
        return "@" in query or re.search("password=.*&", query, re.IGNORECASE) is not None

    def redact(self, text: str) -> str:
        """Servers and redis-py may quote a password in an error."""
        parts = urlsplit(self.single)
        passwords = [value for name, value in parse_qsl(parts.query) if name.endswith("password")]
        if parts.password:
            passwords.append(unquote(parts.password))
        for password in sorted(passwords, key=len, reverse=True):
            text = text.replace(password, "***")
            text = text.replace(repr(password)[1:-1], "***")
        return text


def read_redis_url(text: str) -> RedisUrl:
    """Raises InputError."""
    text = text.strip()  # a secret that is read from a file often ends in a newline
    if unix := _UNIX_URL.fullmatch(text):
        return RedisUrl(f"unix://{_login(unix)}{unix['path']}{unix['query'] or ''}")
    url = _URL.fullmatch(text)
    topology = ""
    if named := re.match(r"rediss?\+(sentinel|cluster):", text.lower()):
        topology = named[1]
    form, default_port, example = _FORMS[topology]
    path = url and re.fullmatch(form, url["path"] or "")
    if not (url and path) or ("," in url["nodes"] and not topology):
        raise InputError(f"--redis-url is not a Redis URL; write it like {example}. {ENCODING_HINT}")
    names = url["nodes"].split(",")
    nodes = tuple(_node(name, default_port) for name in names)
    single = f"{url['scheme'].lower()}://{_login(url)}{names[0]}{path[2] or ''}{url['query'] or ''}"
    return RedisUrl(single, topology, nodes, unquote(path[1]))


def _login(url: re.Match[str]) -> str:
    """Encoded, since urllib refuses brackets and some letters there with an error that quotes them."""
    if not url["login"]:
        return ""
    return quote(url["login"], safe=":%", errors="surrogateescape") + "@"


def _node(name: str, default_port: int) -> tuple[str, int]:
    if not re.search(r":\d+$", name):
        return name.strip("[]"), default_port
    host, port = name.rsplit(":", 1)
    if not 0 < int(port) < 65536:
        raise InputError("--redis-url has a port that is out of range")
    return host.strip("[]"), int(port)
