"""A huge body is written and freed in steps."""

import asyncio
import platform
import random
import ssl
import subprocess
import sys
import threading

import pytest

from kvrouter import freeing
from kvrouter.http.upstream import WRITE_BYTES, Connection, Pool
from kvrouter.pieces import joined


class Transport:
    def __init__(self):
        self.written = []

    def write(self, data):
        self.written.append(bytes(data))

    def is_closing(self):
        return False


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def test_a_large_body_is_written_in_pieces_while_the_worker_takes_them():
    body = random.Random(0).randbytes(3 * WRITE_BYTES + 1)
    transport = Transport()
    connection = Connection(Pool("http://127.0.0.1", ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)))
    connection.connection_made(transport)
    connection.send(b"POST", b"/", b"", body)
    connection.pause_writing()
    await turns(10)
    assert transport.written[1:] == [body[:WRITE_BYTES]]
    connection.resume_writing()
    await turns(10)
    assert b"".join(transport.written[1:]) == body
    assert max(map(len, transport.written)) == WRITE_BYTES


MAKES_A_BLOCK = """
from kvrouter import freeing
freeing.map_large_blocks()
bytearray(30 << 20)  # by default, freeing this makes glibc keep smaller blocks in its heap
block = bytes(8 << 20)
with open("/proc/self/maps") as maps:
    heap = [line.split()[0].split("-") for line in maps if "[heap]" in line]
assert heap
assert not any(int(start, 16) <= id(block) < int(end, 16) for start, end in heap)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_a_large_block_stays_out_of_the_heap():
    subprocess.run([sys.executable, "-c", MAKES_A_BLOCK], check=True)


def test_a_huge_body_is_freed_by_a_thread_once_its_last_view_has_gone(monkeypatch):
    size = freeing.HUGE_BYTES + 12345
    freed = threading.Event()
    waited = threading.Semaphore(0)
    return_pages = freeing._return_pages

    def recorded(data):
        return_pages(data)
        if len(data) == size:
            freed.set()

    class Clock:
        @staticmethod
        def sleep(seconds):
            waited.release()
            freed.wait(0.001)

    monkeypatch.setattr(freeing, "_return_pages", recorded)
    monkeypatch.setattr(freeing, "time", Clock)
    view = memoryview(joined([b"a" * size]))[100_000:100_003]
    while waited.acquire(blocking=False):
        pass
    for _ in range(3):
        assert waited.acquire(timeout=30)
    assert not freed.is_set()
    assert view == b"aaa"
    del view
    assert freed.wait(30)
