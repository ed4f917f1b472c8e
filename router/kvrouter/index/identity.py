"""Tells apart the fleets that share a Redis. A fleet is known by where its workers come from."""

from collections.abc import Iterable, Set

from xxhash import xxh3_64_hexdigest


def digest(words: Iterable[str]) -> str:
    return xxh3_64_hexdigest("\n".join(words).encode())


def same_fleet(sources: Set[str], others: Set[str]) -> bool:
    """Lists change with the config, so they need not be equal. One borrowed worker joins no large fleets."""
    shared = len(sources & others)
    return shared > 0 and 2 * shared >= min(len(sources), len(others))
