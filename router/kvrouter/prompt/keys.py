"""Block keys: an xxhash chain over token ids, so that equal keys mean an equal prefix."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4


def pack(token_ids: Iterable[int]) -> bytes:
    """Token ids as uint32s. Raises OverflowError or TypeError on anything else."""
    return array("I", token_ids).tobytes()


def root_key(model: str, adapter: str, salt: str) -> int:
    """The parent of block 0. It keeps models, LoRA adapters and cache salts apart."""
    key = 0
    for part in (model, adapter, salt):
        key = xxh3_64_intdigest(part.encode(errors="surrogatepass"), key)
    return key


def chain(parent: int, tokens: bytes, block_size: int) -> list[int]:
    """One key for each full block of packed tokens."""
    width = block_size * TOKEN_BYTES
    return [
        parent := xxh3_64_intdigest(tokens[start : start + width], parent)
        for start in range(0, len(tokens) - width + 1, width)
    ]


@dataclass(slots=True)
class Prompt:
    """One sequence's packed tokens.

    The first `exact` are the ids that the engine computes. The rest are stand-ins, such as text at four
    bytes a token or a digest of an image: they match this router's own dispatches, never an engine's events.
    """

    tokens: bytes = b""
    exact: int = 0
    adapter: str = ""
    salt: str = ""
    # Tokens of a batch's other prompts. They count as work, but only the first prompt is matched.
    batched_tokens: int = 0
    _keys: dict[tuple[str, int], list[int]] = field(default_factory=dict, repr=False, compare=False)

    @property
    def length(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    def token_ids(self, count: int) -> list[int]:
        return array("I", self.tokens[: count * TOKEN_BYTES]).tolist()

    def prefix(self, length: int) -> "Prompt":
        """Its first tokens, which must be exact."""
        keys = {(model, size): keys[: length // size] for (model, size), keys in self._keys.items()}
        return Prompt(self.tokens[: length * TOKEN_BYTES], length, self.adapter, self.salt, _keys=keys)

    def keys(self, model: str, block_size: int) -> list[int]:
        """The chain for workers of this base model and block size, computed once."""
        keys = self._keys.get((model, block_size))
        if keys is None:
            keys = chain(root_key(model, self.adapter, self.salt), self.tokens, block_size)
            self._keys[model, block_size] = keys
        return keys
