"""The kinds of KV cache that a model's layers can have."""

from enum import StrEnum


class CacheKind(StrEnum):
    FULL = "full"
    SLIDING_WINDOW = "sliding window"
    RECURRENT = "recurrent"  # Mamba, gated delta nets and other linear attention


def kind_of_spec(name: str) -> CacheKind | None:
    """By the name in a KV event. None for a kind that the index does not follow."""
    if name.endswith(("full_attention", "mla_attention")):
        return CacheKind.FULL
    if name.startswith("sliding_window"):
        return CacheKind.SLIDING_WINDOW
    if name == "mamba":
        return CacheKind.RECURRENT
    return None
