"""The events that a client has been sent, kept unread in case their worker fails."""

import zlib

# Events repeat most of their bytes, so packing saves over 90% of the memory. The bound is some 50,000 tokens.
PACK_BYTES = 8 << 10
MAX_PACKED_BYTES = 1 << 20
MAX_BYTES = 32 << 20


class Transcript:
    def __init__(self) -> None:
        self._recent: list[bytes] = []
        self._recent_bytes = 0
        self._packed: list[bytes] | None = []  # None once it is too long
        self._packed_bytes = 0
        self._unpacked_bytes = 0

    def add(self, events: bytes) -> None:
        self._recent.append(events)
        self._recent_bytes += len(events)
        if self._recent_bytes > PACK_BYTES:
            self._pack()

    def read(self) -> bytes | None:
        """None if it could not all be kept."""
        if self._packed is None:
            return None
        return b"".join([zlib.decompress(part) for part in self._packed] + self._recent)

    def _pack(self) -> None:
        if self._packed is not None:
            part = zlib.compress(b"".join(self._recent), level=1)
            self._packed.append(part)
            self._packed_bytes += len(part)
            self._unpacked_bytes += self._recent_bytes
            if self._packed_bytes > MAX_PACKED_BYTES or self._unpacked_bytes > MAX_BYTES:
                self._packed = None
        self._recent = []
        self._recent_bytes = 0
