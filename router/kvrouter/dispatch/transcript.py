"""The events that a client has been sent, kept unread in case their worker fails."""

import zlib

# Events repeat most of their bytes, so a long answer is kept packed. The bound is some 50,000 tokens.
PACK_BYTES = 8 << 10
MAX_PACKED_BYTES = 1 << 20
MAX_BYTES = 32 << 20


class Transcript:
    __slots__ = ("_packed", "_packed_bytes", "_packed_size", "_recent", "_recent_bytes")

    def __init__(self) -> None:
        self._recent: list[bytes] = []  # thousands of buffers that grow would fragment the heap
        self._packed: list[bytes] | None = []
        self._packed_size = self._packed_bytes = self._recent_bytes = 0

    def add(self, events: bytes) -> None:
        self._recent.append(events)
        self._recent_bytes += len(events)
        if self._recent_bytes > PACK_BYTES:
            if self._packed is not None:
                # A small window is enough for events, and takes far less to set up.
                packer = zlib.compressobj(1, wbits=10, memLevel=3)
                self._packed.append(packer.compress(b"".join(self._recent)) + packer.flush())
                self._packed_size += len(self._packed[-1])
                self._packed_bytes += self._recent_bytes
                if self._packed_size > MAX_PACKED_BYTES or self._packed_bytes > MAX_BYTES:
                    self.give_up()
            self._recent, self._recent_bytes = [], 0

    def give_up(self) -> None:
        self._packed = None

    def read(self) -> bytes | None:
        """None if it could not all be kept."""
        return (
            None if self._packed is None else b"".join([*map(zlib.decompress, self._packed), *self._recent])
        )
