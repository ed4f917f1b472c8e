"""What the worst bodies that the limits allow do to another client's stream."""

import asyncio
import gzip
import json
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.cpu import slicing
from benchmarks.cpu.canned import CannedServer
from benchmarks.cpu.checkout import THIS_CHECKOUT
from benchmarks.cpu.stalls import POLL_SECONDS, StreamingRouter, canned_server
from benchmarks.cpu.traffic import text
from kvrouter.errors import InputError
from kvrouter.http.upstream import Pool
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.messages import MESSAGES
from kvrouter.protocols.responses import RESPONSES
from kvrouter_loadtest.reports.parts import Table

MIB = 1 << 20
LARGEST = 512 * MIB - 1000
KEY = "sk-benchmark-of-large-bodies"
# Like some models' own, it looks through the conversation for each message.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for message in messages %}{% set seen = namespace(last=false) %}"
    "{% for other in messages %}{% if other.role == 'user' %}{% set seen.last = other == message %}"
    "{% endif %}{% endfor %}"
    "<|im_start|>{{ message.role }} {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call | tojson }}{% endfor %}<|im_end|>{% endfor %}"
)
_HELLO = b'"messages":[{"role":"user","content":"Hello"}]'
_JSON = b"content-type: application/json\r\n"
_FORM = b"content-type: multipart/form-data; boundary=b\r\n"
_TRANSCRIPTIONS = "/v1/audio/transcriptions"
_BLOCKS = 1000


@dataclass
class _Case:
    name: str
    build: Callable[[], bytes]
    path: str = CHAT
    status: int = 200
    headers: bytes = _JSON
    legs: int = 1  # that the workers must get


def _body(*fields: bytes) -> bytes:
    return b'{"model":"m",%b}' % b",".join(fields)


def _list(name: bytes, item: bytes, count: int) -> bytes:
    return b'"%b":[%b%b]' % (name, (item + b",") * (count - 1), item)


def _messages(content: bytes, count: int) -> bytes:
    return _body(_list(b"messages", b'{"role":"user","content":%b}' % content, count))


def _one_text(size: int, word: bytes = b"word ") -> bytes:
    return _messages(b'"%b"' % (word * (size // len(word))), 1)


def _long_chat() -> bytes:
    return _messages(msgspec.json.encode(text(10_000)), 95)


def _tools(count: int) -> bytes:
    schema = b'{"type":"object","properties":{"path":{"type":"string","description":"%b"}}}' % (b"a " * 50)
    tool = b'{"type":"function","name":"f","function":{"name":"f","parameters":%b}}' % schema
    return _list(b"tools", tool, count)


def _one_schema(item: bytes, count: int) -> bytes:
    tool = b'{"type":"function","function":{"name":"f","parameters":{%b}}}' % _list(b"enum", item, count)
    return _body(_HELLO, _list(b"tools", tool, 1))


def _fields(count: int) -> bytes:
    return _body(_HELLO, b",".join(b'"%x":0' % number for number in range(count)))


def _image(size: int) -> bytes:
    part = b'{"type":"image_url","uuid":"1","image_url":{"url":"data:image/png;base64,%b"}}' % (b"A" * size)
    return _messages(b"[%b]" % part, 1)


def _token_ids() -> bytes:
    return _body(_list(b"prompt", b"31000", 1_000_000))


def _audio(files: int) -> bytes:
    """It asks for a stream, so the router adds fields and writes the form again."""
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    file = part % (b"file", bytes(LARGEST // files - 100))
    return b"".join([part % (b"model", b"m"), part % (b"stream", b"true"), *[file] * files, b"--b--\r\n"])


def _whole_cases() -> Iterator[_Case]:
    yield _Case("1,901 one-letter messages", partial(_messages, b'"a"', 1901))
    yield _Case("A chat of about a million tokens", _long_chat)
    yield _Case("A million token ids", _token_ids, COMPLETIONS)
    yield _Case("4,096 prompts in a batch", lambda: _body(_list(b"prompt", b'"a b c"', 4096)), COMPLETIONS)
    yield _Case("600,000 messages", partial(_messages, b'"a"', 600_000))
    yield _Case("99,000 messages, by Messages", partial(_messages, b'"a"', 99_000), MESSAGES)
    yield _Case("200,000 messages, by Messages", partial(_messages, b'"a"', 200_000), MESSAGES)
    yield _Case("19,000 tools, by Responses", lambda: _body(b'"input":"Hi"', _tools(19_000)), RESPONSES)
    yield _Case("80,000 tools, by Responses", lambda: _body(b'"input":"Hi"', _tools(80_000)), RESPONSES)
    yield _Case("A schema of 99,000 lists", partial(_one_schema, b"[]", 99_000))
    yield _Case("A schema of 340,000 lists", partial(_one_schema, b"[]", 340_000))
    yield _Case("A schema of 1.2 million numbers", partial(_one_schema, b"0.123", 1_200_000))
    yield _Case("4 million brackets and commas", partial(_one_schema, b"[]", 1_390_000))
    yield _Case("2 million fields", partial(_fields, 2_000_000), status=400, legs=0)
    yield _Case("One text with escapes", partial(_one_text, 31 * MIB, "wörd €\\n".encode()))
    yield _Case("One image with a uuid", partial(_image, 31 * MIB))
    yield _Case("The largest text", partial(_one_text, LARGEST))
    gzipped = _JSON + b"content-encoding: gzip\r\n"
    yield _Case("The same, in gzip", lambda: gzip.compress(_one_text(LARGEST), 1), headers=gzipped)
    yield _Case("The largest audio file", partial(_audio, 1), _TRANSCRIPTIONS, headers=_FORM)
    yield _Case("The same, as 900 files", partial(_audio, 900), _TRANSCRIPTIONS, headers=_FORM)


def _split_cases() -> Iterator[_Case]:
    yield _Case("Split: a million token ids", _token_ids, COMPLETIONS, legs=2)
    yield _Case("Split: the largest text", partial(_one_text, LARGEST), legs=2)


def _sliced_cases() -> Iterator[_Case]:
    yield _Case("Sliced: a million token ids", _token_ids, COMPLETIONS, legs=2)
    yield _Case("Sliced: a chat of about a million tokens", _long_chat, legs=2)


async def _post(url: str, case: _Case, body: bytes, statuses: list[int]) -> None:
    reply = await Pool(url, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)).acquire()
    headers = b"authorization: Bearer %b\r\n" % KEY.encode()
    try:
        reply.send(b"POST", case.path.encode(), headers + case.headers, body)
        await reply.read_all(MIB)
    finally:
        reply.close()
    statuses.append(reply.status)


async def _wait_for_tokenizer(router: StreamingRouter) -> None:
    for _ in range(600):
        status = msgspec.json.decode(await router.page("/status"))["tokenizers"]["m"]
        if status == "exact":
            return
        await asyncio.sleep(POLL_SECONDS)
    raise InputError(f"kvrouter would be measured without tokenizing: {status}")


def _fleets(worker: str, prefiller: str) -> Iterator[tuple[str, Iterator[_Case]]]:
    """A config for each way to run a request, and the cases that are sent under it."""
    yield f"worker_urls: [{worker}]\n", _whole_cases()
    yield f"prefill: [{prefiller}]\ndecode: [{worker}]\nvllm_pd_disaggregation: true\n", _split_cases()
    yield f"worker_urls: [{worker}]\npolicy: {slicing.__file__}:SliceOnce\n", _sliced_cases()


async def _rows(name: str, checkout: Path, tokenizer: str) -> AsyncIterator[list[str]]:
    # A tenant's body gets a salt, and so takes the longest path.
    config = f"client_keys: [{{key: {KEY}, tenant: t}}]\n"
    config += f"models: {{m: {{chat_template: {json.dumps(TEMPLATE)}}}}}\n"
    async with canned_server(_BLOCKS, tokenizer) as worker, canned_server(_BLOCKS, tokenizer) as prefiller:
        # They share this process with the stream's client, which joining a huge body would stall.
        worker.kept_chunks = 1
        prefiller.kept_chunks = 1
        for fleet, cases in _fleets(worker.url, prefiller.url):
            async with AsyncExitStack() as stack:
                router = StreamingRouter(stack, worker)
                router.write_config(fleet + config)
                await router.start(checkout, KEY)
                await _wait_for_tokenizer(router)
                for case in cases:
                    cells = await _measure(router, prefiller, case, checked=checkout == THIS_CHECKOUT)
                    yield [case.name, name, *cells]


async def _measure(
    router: StreamingRouter, prefiller: CannedServer, case: _Case, *, checked: bool
) -> list[str]:
    body = case.build()
    statuses: list[int] = []
    posts_before = router.worker.posts + prefiller.posts
    stall = await router.measure(partial(_post, router.url, case, body, statuses))
    legs = router.worker.posts + prefiller.posts - posts_before
    if checked and (statuses != [case.status] or legs != case.legs):
        raise RuntimeError(f"{case.name}: the router answered {statuses[0]}, after {legs} legs")
    times = [f"{stall.added_gap * 1000:.0f}", f"{stall.longest_turn * 1000:.0f}", f"{stall.cpu:.2f}"]
    return [f"{len(body) / 1e6:.2f}", str(statuses[0]), *times]


async def bodies(tokenizer: str, other: Path | None) -> Table:
    rows = [row async for row in _rows("this", THIS_CHECKOUT, tokenizer)]
    if other:
        rows += [row async for row in _rows(other.name, other, tokenizer)]
    return Table(
        ["Beside a stream", "Router", "MB", "Status", "Added gap, ms", "Longest turn, ms", "CPU, s"],
        rows,
        "The worst bodies, each sent once by a tenant.",
    )
