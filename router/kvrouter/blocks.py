"""Block keys: an xxhash chain over token ids, so that equal keys mean an equal prefix."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from struct import iter_unpack

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4


def pack(token_ids: Iterable[int]) -> bytes:
    """Token ids as uint32s. Raises OverflowError or TypeError on anything else."""
    if not isinstance(token_ids, list):
        token_ids = list(token_ids)
    # Against the constructor, this saves over 3% of the benchmark's 8k token ids, with their KV events.
    packed = array("I")
    packed.fromlist(token_ids)
    return packed.tobytes()


def root_key(model: str, adapter: str, salt: str) -> int:
    """The parent of block 0. It keeps models, LoRA adapters and cache salts apart."""
    key = 0
    for name in (model, adapter, salt):
        key = xxh3_64_intdigest(name.encode(errors="surrogatepass"), key)
    return key


def chain(parent: int, tokens: bytes, block_size: int) -> list[int]:
    """One key for each full block of packed tokens. Each key is the seed of the next."""
    width = block_size * TOKEN_BYTES
    end = len(tokens) - len(tokens) % width
    keys = []
    key = parent
    for (block,) in iter_unpack(f"{width}s", tokens[:end]):
        key = xxh3_64_intdigest(block, key)
        keys.append(key)
    return keys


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
    # By model, adapter and block size. A chain may be only begun.
    _keys: dict[tuple[str, str, int], list[int]] = field(default_factory=dict, repr=False, compare=False)
    length: int = field(init=False)
    total_tokens: int = field(init=False)  # with the batched ones

    def __post_init__(self) -> None:
        self.length = len(self.tokens) // TOKEN_BYTES
        self.total_tokens = self.length + self.batched_tokens

    def token_ids(self, count: int) -> list[int]:
        return array("I", self.tokens[: count * TOKEN_BYTES]).tolist()

    def prefix(self, length: int, more: bytes = b"") -> "Prompt":
        """Its first tokens, and `more`. All must be exact."""
        keys = {}
        # A copy, since another thread may be adding a chain.
        for (model, adapter, block_size), known in self._keys.copy().items():
            keys[model, adapter, block_size] = known[: length // block_size]
        tokens = self.tokens[: length * TOKEN_BYTES] + more
        return Prompt(tokens, len(tokens) // TOKEN_BYTES, self.adapter, self.salt, _keys=keys)

    def keys(self, model: str, block_size: int) -> list[int]:
        """The chain for workers of this base model and block size, computed once."""
        kind = (model, self.adapter, block_size)
        keys = self._keys.get(kind, [])
        if len(keys) == self.length // block_size:
            return keys
        parent = keys[-1] if keys else root_key(model, self.adapter, self.salt)
        done = len(keys) * block_size * TOKEN_BYTES
        keys += chain(parent, self.tokens[done:], block_size)
        self._keys[kind] = keys
        return keys

    def exact_keys(self, model: str, block_size: int) -> list[int]:
        keys = self.keys(model, block_size)
        if self.exact == self.length:
            return keys
        return keys[: self.exact // block_size]
