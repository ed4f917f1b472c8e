"""Reads an image's size, or the length of a sound, from a few bytes of its base64."""

from binascii import a2b_base64

# A JPEG's size and a WAV's format come after any number of other segments.
MAX_SEGMENTS = 32
# For a sound whose header gives no length: 128 kbit/s.
USUAL_BYTES_A_SECOND = 16_000

# The markers from 0xC0 to 0xCF begin a frame, but for three that begin tables.
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
# In kbit/s, by the index in the header of a frame.
_MPEG1_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class Base64File:
    """A file inside a string. Only the bytes that are asked for are decoded."""

    def __init__(self, text: str, start: int) -> None:
        self._text = text
        self._start = start
        self.size = (len(text) - start) * 3 // 4

    def read(self, offset: int, length: int) -> bytes:
        """It gives fewer bytes at the end of the file, and none if they are not base64."""
        first = self._start + offset // 3 * 4
        last = self._start + (offset + length + 2) // 3 * 4
        try:
            data = a2b_base64(self._text[first:last], strict_mode=True)
        except ValueError:
            return b""
        return data[offset % 3 :][:length]


def image_pixels(file: Base64File) -> int:
    """Of a PNG, JPEG, GIF or WebP. 0 if it is anything else."""
    head = file.read(0, 30)
    if head.startswith(b"\x89PNG"):
        return int.from_bytes(head[16:20]) * int.from_bytes(head[20:24])
    if head.startswith(b"\xff\xd8"):
        return _jpeg_pixels(file)
    if head.startswith(b"GIF8"):
        return _little(head[6:8]) * _little(head[8:10])
    if head[8:12] == b"WEBP":
        return _webp_pixels(head)
    return 0


def audio_seconds(file: Base64File) -> float:
    """Exact for WAV, FLAC and MP3 at a constant rate. Any other is judged by its size."""
    head = file.read(0, 26)
    if head[8:12] == b"WAVE":
        seconds = _wav_seconds(file)
    elif head.startswith(b"fLaC"):
        seconds = _flac_seconds(head)
    else:
        seconds = _mp3_seconds(file, head)
    return seconds or file.size / USUAL_BYTES_A_SECOND


def _jpeg_pixels(file: Base64File) -> int:
    offset = 2
    for _ in range(MAX_SEGMENTS):
        segment = file.read(offset, 9)
        if len(segment) < 9 or segment[0] != 0xFF:
            break
        if segment[1] in _JPEG_FRAMES:
            return int.from_bytes(segment[5:7]) * int.from_bytes(segment[7:9])
        offset += 2 + int.from_bytes(segment[2:4])
    return 0


def _webp_pixels(head: bytes) -> int:
    match head[12:16]:
        case b"VP8 ":
            return (_little(head[26:28]) & 0x3FFF) * (_little(head[28:30]) & 0x3FFF)
        case b"VP8L":
            bits = _little(head[21:25])
            return ((bits & 0x3FFF) + 1) * ((bits >> 14 & 0x3FFF) + 1)
        case b"VP8X":
            return (_little(head[24:27]) + 1) * (_little(head[27:30]) + 1)
    return 0


def _wav_seconds(file: Base64File) -> float:
    offset = 12
    for _ in range(MAX_SEGMENTS):
        chunk = file.read(offset, 20)
        bytes_a_second = _little(chunk[16:20])
        if chunk.startswith(b"fmt ") and bytes_a_second:
            # The header's own length is wrong in a file that was written as a stream.
            return file.size / bytes_a_second
        length = _little(chunk[4:8])
        offset += 8 + length + length % 2
    return 0


def _flac_seconds(head: bytes) -> float:
    bits = int.from_bytes(head[18:26])
    sample_rate = bits >> 44
    samples = bits % 2**36
    if not sample_rate:
        return 0
    return samples / sample_rate


def _mp3_seconds(file: Base64File, head: bytes) -> float:
    start = 0
    if head.startswith(b"ID3"):
        for byte in head[6:10]:  # the tag's length, at seven bits a byte
            start = start << 7 | byte
        start += 10
    frame = file.read(start, 3)
    is_layer_3 = len(frame) == 3 and frame[0] == 0xFF and frame[1] & 0xE6 == 0xE2
    if not is_layer_3:
        return 0
    rates = _MPEG2_RATES
    if frame[1] & 0x08:
        rates = _MPEG1_RATES
    kilobits = rates[frame[2] >> 4]
    if not kilobits:
        return 0
    return (file.size - start) * 8 / (kilobits * 1000)


def _little(data: bytes) -> int:
    return int.from_bytes(data, "little")
