"""Frees huge bodies beside the event loop.

Python frees an object where its last reference ends, and holds the GIL while the kernel takes the pages
back: about 100 ms for 512 MiB. So a thread keeps the last reference, and returns the pages without the GIL.
"""

import ctypes
import mmap
import sys
import time
from threading import Thread

# Each has a thread while it lives, so the limit on open requests' bytes bounds the threads.
HUGE_BYTES = 32 << 20
POLL_SECONDS = 0.05
# While the kernel works on one step, other threads cannot map memory.
STEP_BYTES = 4 << 20
# A block of this size or more has pages of its own.
MAPPED_BYTES = 4 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def map_large_blocks() -> None:
    """So that a large buffer grows by moving its pages.

    Left alone, glibc comes to keep blocks of up to 32 MiB in its heap, where growing one may copy it all.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_MMAP_THRESHOLD, MAPPED_BYTES)
        # Setting one stops glibc from adjusting the other, which it would keep at this ratio.
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * MAPPED_BYTES)


def free_in_background(data: bytes) -> None:
    """Once nothing else refers to it. Call this only once for an object."""
    if len(data) >= HUGE_BYTES:
        Thread(target=_free_when_unused, args=([data],), name="kvrouter-free", daemon=True).start()


def _free_when_unused(held: list[bytes]) -> None:
    # What the count is for an object that only a list holds depends on Python's version.
    unused = [object()]
    while sys.getrefcount(held[0]) > sys.getrefcount(unused[0]):
        time.sleep(POLL_SECONDS)
    _return_pages(held.pop())


def _return_pages(data: bytes) -> None:
    """Those that lie wholly within it. Its content is lost."""
    address = ctypes.c_void_p.from_buffer_copy(ctypes.c_char_p(data)).value
    assert address
    first = address + -address % mmap.PAGESIZE
    end = (address + len(data)) // mmap.PAGESIZE * mmap.PAGESIZE
    for start in range(first, end, STEP_BYTES):
        _madvise(start, min(STEP_BYTES, end - start), mmap.MADV_DONTNEED)
