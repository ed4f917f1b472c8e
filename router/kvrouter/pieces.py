"""Handles many bytes in short steps. One call into C holds the GIL to its end, even in a thread."""

from collections.abc import Iterable, Iterator
from io import BytesIO

from msgspec import Raw

from kvrouter.freeing import free_in_background

PIECE_BYTES = 128 << 10

Buffer = bytes | bytearray | memoryview | Raw


def pieces(data: Buffer, overlap: int = 0) -> Iterator[bytes]:
    """Each piece also has the first `overlap` bytes of the next."""
    view = memoryview(data)
    for start in range(0, len(view), PIECE_BYTES):
        yield bytes(view[start : start + PIECE_BYTES + overlap])


def joined(parts: Iterable[Buffer]) -> bytes:
    whole = BytesIO()
    try:
        for part in parts:
            for piece in pieces(part):
                whole.write(piece)
    finally:
        data = taken_from(whole)  # or an error's traceback would carry it to the event loop
    return data


def taken_from(buffer: BytesIO) -> bytes:
    """Closes it. Nothing is copied, where joining a list of pieces would copy them all at once."""
    data = buffer.getvalue()
    buffer.close()
    free_in_background(data)
    return data


def contains(data: Buffer, words: tuple[bytes, ...]) -> bool:
    """Any of the words."""
    for piece in pieces(data, overlap=max(map(len, words))):
        for word in words:
            if word in piece:
                return True
    return False
