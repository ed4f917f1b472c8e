"""--redis-url is read as it was meant, and its passwords are never shown."""

import traceback

import pytest

from kvrouter.errors import InputError
from kvrouter.index.redis_link import RedisLink
from kvrouter.index.redis_url import RedisUrl, read_redis_url
from tests.support.ports import free_port
from tests.support.redis_server import RedisServer


def refusal(url):
    with pytest.raises(InputError) as refused:
        RedisLink(read_redis_url(url), "kvrouter")
    return "".join(traceback.format_exception(refused.value))


def test_a_url_is_read_in_any_case_and_with_default_ports():
    nodes = (("a", 26379), ("::1", 7))
    expected = RedisUrl("rediss://u:p@a/2?x=1", "sentinel", nodes, "my master")
    assert read_redis_url("REDISS+Sentinel://u:p@a,[::1]:7/my%20master/2?x=1\n") == expected


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:secret@a,b", "like redis://host"),
        ("redis+sentinel://:secret@a", "/mymaster"),
        ("redis+cluster://:secret@a/3", "like redis+cluster"),
        ("redis://:secret@a:99999", "out of range"),
        ("redis://:secret@a?colour=red", "colour"),
        ("redis+cluster://:secret@a?colour=red", "colour"),
        ("redis+sentinel://:secret@a/m?colour=red", "colour"),
        ("redis://:secret@a?socket_timeout=soon", "socket_timeout"),
        ("redis://:x@secret?secret=x@a", "%3F"),
        ("redis://:x@secret?secret@a", "%3F"),
        ("redis://:secret#secret@a", "%23"),
        ("redis+sentinel://:x@secret/secret@a", "%2F"),
        ("redis+sentinel://a/m?sentinel_password=x&secret=x", "%26"),
        ("redis+sentinel://a/m?sentinel_password=x&secret", "%26"),
        ("unix://:secret/secret@/run/redis.sock", "%2F"),
        ("unix://:x@/secret@/run/redis.sock", "%2F"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url, message):
    text = refusal(url)
    assert message in text
    assert "secret" not in text


@pytest.mark.parametrize("password", ["[secret]", "sec@ret:", "se\\cret", "sec℀ret", "sec ret+="])
@pytest.mark.parametrize("form", ["redis://:{password}@127.0.0.1:{port}", "unix://:{password}@{path}"])
async def test_a_password_with_odd_characters_works(stage, tmp_path_factory, password, form):
    folder = tmp_path_factory.mktemp("redis")
    server = RedisServer(folder, f"unixsocket {folder}/socket").start()
    stage.stack.callback(server.stop)
    server.client.config_set("requirepass", password)
    url = form.format(password=password, port=server.port, path=folder / "socket")
    link = RedisLink(read_redis_url(url), "kvrouter")
    stage.stack.push_async_callback(link.close)
    assert await link.call("PING")


@pytest.mark.parametrize("fault", ["no sentinel", "a server that echoes"])
async def test_a_failure_shows_no_password(stage, tmp_path, caplog, fault):
    caplog.set_level("DEBUG", "kvrouter")
    url = f"redis+sentinel://:secret@127.0.0.1:{free_port()}/m?sentinel_password=secret%5C2"
    if fault == "a server that echoes":
        # Its "unknown command" error quotes the arguments.
        server = RedisServer(tmp_path, 'rename-command AUTH ""', 'rename-command HELLO ""').start()
        stage.stack.callback(server.stop)
        url = f"redis://:secret@127.0.0.1:{server.port}"
    status = await (await stage.router(await stage.worker(), redis_url=url)).status()
    assert status["redis"].startswith("unavailable")
    assert "secret" not in f"{status} {caplog.text}"
