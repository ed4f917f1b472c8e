"""The events that a client has been sent, kept unread in case their worker fails."""

import zlib

# Events repeat most of their bytes, so a long answer is kept packed. The bound is some 50,000 tokens.
PACK_BYTES = 16 << 10
MAX_PACKED_BYTES = 1 << 20
MAX_BYTES = 32 << 20


class Transcript:
    __slots__ = ("_packed", "_packed_bytes", "_packed_size", "_recent")

    def __init__(self) -> None:
        self._recent = bytearray()
        self._packed: list[bytes] | None = []
        self._packed_size = self._packed_bytes = 0

    def add(self, events: bytes) -> None:
        recent = self._recent
        recent += events
        if len(recent) > PACK_BYTES:
            if self._packed is not None:
                self._packed.append(zlib.compress(recent, 1))
                self._packed_size += len(self._packed[-1])
                self._packed_bytes += len(recent)
                if self._packed_size > MAX_PACKED_BYTES or self._packed_bytes > MAX_BYTES:
                    self.give_up()
            recent.clear()

    def give_up(self) -> None:
        self._packed = None

    def read(self) -> bytes | None:
        """None if it could not all be kept."""
        return None if self._packed is None else b"".join([*map(zlib.decompress, self._packed), self._recent])
