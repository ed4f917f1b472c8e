"""OpenAI's list of models."""

from collections.abc import Mapping

import msgspec


def model_list(entries: Mapping[str, Mapping[str, object]], aliases: Mapping[str, str]) -> bytes:
    """`entries` are the workers' own, by name. An alias repeats its model's, if that is served."""
    listed = list(entries.values())
    for alias, name in aliases.items():
        if name in entries:
            listed.append({**entries[name], "id": alias})
    return msgspec.json.encode({"object": "list", "data": listed})
