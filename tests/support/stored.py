"""Reads what routers have stored in Redis, by the documented layout alone."""

import msgspec


def key(worker, name, namespace="kvrouter"):
    return f"{namespace}:v1:{{{worker.url}}}:{name}"


def stored_blocks(client, worker, tier="gpu", namespace="kvrouter"):
    """From the engine's hashes to the router's keys."""
    blocks = {}
    for entry in map(msgspec.msgpack.decode, client.lrange(key(worker, "log", namespace), 0, -1)):
        for changes in entry.get("changes", {}).get(tier, []):
            blocks.update(zip(changes.get("labels", []), changes.get("values", []), strict=True))
            for label in changes.get("removed", []):
                blocks.pop(label, None)
    return blocks
