"""How many tokens an image or a sound is taken to be."""

import io
import random
import struct
import wave
from base64 import b64encode

import pytest

from kvrouter.prompt.encoder import Encoder
from kvrouter.protocols.media import MAX_MEDIA_TOKENS, MEDIA_TOKENS, VIDEO_TOKENS, media_kind, media_tokens
from kvrouter.protocols.routes import ROUTES
from kvrouter.protocols.text import MAX_TEXT
from tests.prompt.models import body, encoder_for

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
WIDTH = 1920
HEIGHT = 1080
# Qwen2.5-VL makes 2,691 of an image of this size, and Qwen3-VL 2,040.
FULL_HD_TOKENS = 2314


def png(width, height):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, height) + bytes(9)


def segment(marker, content):
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def jpeg(*segments):
    return b"\xff\xd8" + b"".join(segments) + segment(0xC2, struct.pack(">BHH", 8, HEIGHT, WIDTH) + bytes(10))


def webp(kind, content):
    return b"RIFF\0\0\0\0WEBP" + kind + bytes(4) + content + bytes(10)


def wav(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((2, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(4 * 8000 * seconds))
    return file.getvalue()


IMAGES = {
    "png": png(WIDTH, HEIGHT),
    "jpeg": jpeg(segment(0xE1, bytes(60_000)), segment(0xC4, bytes(30))),
    "gif": b"GIF89a" + struct.pack("<HH", WIDTH, HEIGHT) + bytes(4),
    "webp": webp(b"VP8 ", b"\0\0\0\x9d\x01\x2a" + struct.pack("<HH", WIDTH, HEIGHT)),
    "lossless webp": webp(b"VP8L", b"\x2f" + struct.pack("<I", WIDTH - 1 | HEIGHT - 1 << 14)),
    "extended webp": webp(
        b"VP8X", bytes(4) + (WIDTH - 1).to_bytes(3, "little") + struct.pack("<I", HEIGHT - 1)
    ),
}
TEN_SECONDS = {
    "wav": wav(10),
    "wav with a note first": wav(10).replace(b"fmt ", b"JUNK\3\0\0\0abc\0fmt ", 1),
    "flac": b"fLaC" + bytes(14) + (44_100 << 44 | 441_000).to_bytes(8) + bytes(20),
    "mp3 at 64 kbit/s": b"ID3\4\0\0\0\0\1\0" + bytes(128) + b"\xff\xfb\x50" + bytes(79_997),
    "mp3 at 40 kbit/s": b"\xff\xf3\x50" + bytes(49_997),
    "unknown": b"OggS" + bytes(160_000),
}


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


@pytest.mark.parametrize("name", IMAGES)
def test_an_image_counts_by_its_pixels_in_every_api(name):
    data = IMAGES[name]
    parts = [
        image_part(data),
        {"type": "input_image", "image_url": data_url(data)},
        {"type": "image", "source": {"type": "base64", "data": b64encode(data).decode()}},
        data_url(data),
    ]
    assert [media_tokens(part) for part in parts] == [FULL_HD_TOKENS] * 4


@pytest.mark.parametrize("name", TEN_SECONDS)
def test_a_sound_counts_by_its_length(name):
    data = TEN_SECONDS[name]
    parts = [
        {"type": "input_audio", "input_audio": {"data": b64encode(data).decode(), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": data_url(data, "audio/wav")}},
    ]
    assert [media_tokens(part) for part in parts] == [250, 250]


@pytest.mark.parametrize(
    ("part", "tokens"),
    [
        ({"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}, MEDIA_TOKENS),
        ({"type": "audio_url", "audio_url": {"url": "https://example.com/cat.wav"}}, MEDIA_TOKENS),
        ({"type": "video_url", "video_url": {"url": "https://example.com/cat.mp4"}}, VIDEO_TOKENS),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,é!"}}, MEDIA_TOKENS),
        ({"type": "image_url", "image_url": [7]}, MEDIA_TOKENS),
        (image_part(jpeg(*[segment(0xE1, b"")] * 100)), MEDIA_TOKENS),
        (image_part(png(2**32 - 1, 2**32 - 1)), MAX_MEDIA_TOKENS),
    ],
)
def test_defaults_and_bounds(part, tokens):
    assert media_tokens(part) == tokens


def test_a_damaged_header_never_raises():
    rng = random.Random(0)
    for data in [*IMAGES.values(), *TEN_SECONDS.values()] * 50:
        damaged = bytearray(data[: rng.randint(1, 60)])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        for media_type in ("image/png", "audio/wav"):
            assert 0 < media_tokens(data_url(damaged, media_type)) <= MAX_MEDIA_TOKENS


def chat_with(*parts):
    return ROUTES["/v1/chat/completions"](body({"messages": [{"role": "user", "content": list(parts)}]}))


def test_a_prompt_grows_by_its_images_with_or_without_a_tokenizer(tmp_path):
    small = chat_with(image_part(png(280, 320)))
    large = chat_with(image_part(IMAGES["png"]))
    for encoder in (encoder_for(tmp_path, TEMPLATE), Encoder()):
        assert encoder.encode(large).length - encoder.encode(small).length == FULL_HD_TOKENS - 100


def test_a_small_body_cannot_claim_a_boundless_prompt(tmp_path):
    request = chat_with(*[image_part(png(10_000, 10_000))] * 1000)
    assert encoder_for(tmp_path, TEMPLATE).encode(request).length == MAX_TEXT // 4


def test_a_part_with_a_uuid_is_media_by_its_keys_whatever_its_type():
    assert media_kind({"type": "text", "text": "x", "uuid": "1", "image_url": "a"}) == "image"
