"""Stand-ins for images, audio and video, which the router never fetches or decodes."""

import msgspec
from xxhash import xxh3_64_hexdigest

from kvrouter.blocks import TOKEN_BYTES

# A guess at what one image costs to prefill. Only the model's own processor knows.
MEDIA_TOKENS = 256

_KINDS = {
    "image": ("image", "image_url", "input_image", "image_embeds"),
    "audio": ("audio_url", "input_audio", "audio_embeds"),
    "video": ("video_url", "video_embeds"),
    "file": ("file", "input_file", "prompt_embeds", "base64"),
}
_KIND_OF = {name: kind for kind, names in _KINDS.items() for name in names}
# vLLM lets a part with one of these keys leave out its type.
_UNTYPED = ("image_url", "image_embeds", "audio_url", "input_audio", "audio_embeds", "video_url")


def media_kind(part: dict[str, object]) -> str | None:
    name = part.get("type") or next((key for key in _UNTYPED if key in part), None)
    if not isinstance(name, str):
        return None
    return _KIND_OF.get(name)


def digest(value: object) -> str:
    """16 hex digits. Clients move cache_control from turn to turn, so it is left out."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return xxh3_64_hexdigest(msgspec.json.encode(value, order="sorted"))


def stand_in(hex_digest: str, tokens: int = MEDIA_TOKENS) -> bytes:
    """Packed tokens. Four hex digits read as an id are beyond every vocabulary."""
    size = tokens * TOKEN_BYTES
    return (hex_digest.encode() * (size // len(hex_digest) + 1))[:size]
