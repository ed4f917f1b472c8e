"""The engine's cache events in vLLM's shapes. Fields are in the order of the array encoding."""

from array import array
from collections.abc import Iterator
from typing import Any

from kvrouter.blocks import TOKEN_BYTES
from kvrouter_loadtest.engine import BlocksOffloaded, BlocksRemoved, BlocksStored, CacheEvent

Fields = dict[str, Any]


class EventShapes:
    """By default vLLM names an offloaded block only by its hash. `self_describing` adds the rest."""

    def __init__(self, block_size: int, self_describing: bool) -> None:
        self._block_size = block_size
        self._self_describing = self_describing
        # The parent and the tokens of each block on the GPU, which is where a block is offloaded from.
        self._contents: dict[int, tuple[int | None, bytes]] = {}

    def translate(self, event: CacheEvent) -> Iterator[Fields]:
        """Events must come in the engine's order."""
        if isinstance(event, BlocksStored):
            if self._self_describing:
                self._remember(event)
            yield self._stored_on_gpu(event)
        elif isinstance(event, BlocksRemoved):
            if self._self_describing:
                self._forget(event)
            yield _removed(event.hashes, "GPU")
        elif isinstance(event, BlocksOffloaded):
            yield from map(self._offloaded, event.hashes)
        else:
            yield _removed(event.hashes, "CPU")

    def _remember(self, event: BlocksStored) -> None:
        width = self._block_size * TOKEN_BYTES
        parent = event.parent
        for number, block in enumerate(event.hashes):
            self._contents[block] = (parent, event.tokens[number * width : (number + 1) * width])
            parent = block

    def _forget(self, event: BlocksRemoved) -> None:
        for block in event.hashes:
            del self._contents[block]

    def _stored_on_gpu(self, event: BlocksStored) -> Fields:
        fields = _stored(event.hashes, event.parent, event.tokens, "GPU")
        fields["extra_keys"] = [[event.salt] if event.salt else None] + [None] * (len(event.hashes) - 1)
        return fields

    def _offloaded(self, block: int) -> Fields:
        if not self._self_describing:
            return _stored([block], None, b"", "CPU")
        parent, tokens = self._contents[block]
        return _stored([block], parent, tokens, "CPU")


def _stored(hashes: list[int], parent: int | None, tokens: bytes, medium: str) -> Fields:
    """With no tokens, a placeholder."""
    fields: Fields = {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": parent,
        "token_ids": array("I", tokens).tolist(),
        "block_size": len(tokens) // TOKEN_BYTES // len(hashes),
        "lora_id": None,
        "medium": medium,
        "lora_name": None,
        "extra_keys": None,
        "group_idx": 0,
    }
    if tokens:
        fields["kv_cache_spec_kind"] = "full_attention"
    return fields


def _removed(hashes: list[int], medium: str) -> Fields:
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium, "group_idx": 0}
