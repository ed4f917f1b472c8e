"""Stand-ins for images, audio and video, of about their size. The router never fetches media."""

import msgspec
from xxhash import xxh3_64, xxh3_64_hexdigest

from kvrouter.blocks import TOKEN_BYTES
from kvrouter.pieces import PIECE_BYTES
from kvrouter.protocols.media_headers import Base64File, audio_seconds, image_pixels

# Only the model's own processor knows the true counts. Most make a token of 28 or 32 pixels square.
PIXELS_A_TOKEN = 28 * 32
AUDIO_TOKENS_A_SECOND = 25
MIN_MEDIA_TOKENS = 16
MAX_MEDIA_TOKENS = 16_384
# For a part whose size cannot be read: about a megapixel, or 40 s of sound.
MEDIA_TOKENS = 1024
VIDEO_TOKENS = 8192

_KINDS = {
    "image": ("image", "image_url", "input_image", "image_embeds"),
    "audio": ("audio_url", "input_audio", "audio_embeds"),
    "video": ("video_url", "video_embeds"),
    "file": ("file", "input_file", "prompt_embeds", "base64"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
# vLLM lets a part with one of these keys leave out its type, and with a uuid ignores the type.
_UNTYPED = ("image_url", "image_embeds", "audio_url", "input_audio", "audio_embeds", "video_url")
# The keys that lead from a part to its bytes, in any of the APIs.
_CONTENT_KEYS = ("image_url", "audio_url", "input_audio", "source", "url", "data")
_MAX_URL_HEAD = 100


def media_kind(part: dict[str, object]) -> str | None:
    name = part.get("type")
    if not name or part.get("uuid") is not None:
        name = next((key for key in _UNTYPED if key in part), name)
    if not isinstance(name, str):
        return None
    return _KIND_OF.get(name)


def media_tokens(part: dict[str, object] | str) -> int:
    """About how many tokens a media part, or a data URL, adds to a prompt."""
    if isinstance(part, str):
        kind: str | None = part[:_MAX_URL_HEAD].removeprefix("data:").partition("/")[0]
    else:
        kind = media_kind(part)
    if kind == "video":
        return VIDEO_TOKENS
    file = _inline_file(part)
    tokens = 0.0
    if file and kind == "image":
        tokens = image_pixels(file) / PIXELS_A_TOKEN
    elif file and kind == "audio":
        tokens = audio_seconds(file) * AUDIO_TOKENS_A_SECOND
    if not tokens:
        return MEDIA_TOKENS
    return min(max(round(tokens), MIN_MEDIA_TOKENS), MAX_MEDIA_TOKENS)


def _inline_file(part: object) -> Base64File | None:
    content = part
    for key in _CONTENT_KEYS:
        if isinstance(content, dict) and key in content:
            content = content[key]
    if not isinstance(content, str):
        return None
    head = content[:_MAX_URL_HEAD]
    if ";base64," in head:
        return Base64File(content, head.index(";base64,") + len(";base64,"))
    if ":" in head:  # a URL
        return None
    return Base64File(content, 0)


def digest(value: object) -> str:
    """16 hex digits. Clients move cache_control from turn to turn, so it is left out."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return xxh3_64_hexdigest(msgspec.json.encode(_abridged(value), order="sorted"))


def _abridged(value: object) -> object:
    """With each long string replaced by its hash, which is taken in short steps."""
    if isinstance(value, dict):
        return {key: _abridged(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_abridged(item) for item in value]
    if not isinstance(value, str) or len(value) <= PIECE_BYTES:
        return value
    hashed = xxh3_64()
    for start in range(0, len(value), PIECE_BYTES):
        hashed.update(value[start : start + PIECE_BYTES].encode())
    return hashed.hexdigest()


def stand_in(hex_digest: str, tokens: int = MEDIA_TOKENS) -> bytes:
    """Packed tokens. Four hex digits read as an id are beyond every vocabulary."""
    size = tokens * TOKEN_BYTES
    return (hex_digest.encode() * (size // len(hex_digest) + 1))[:size]
