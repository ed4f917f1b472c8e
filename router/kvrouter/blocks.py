"""Block keys: an xxhash chain over token ids, so that equal keys mean an equal prefix."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter
from struct import Struct

from xxhash import xxh3_64_intdigest

TOKEN_BYTES = 4
_FIRST = itemgetter(0)


def pack(token_ids: Iterable[int]) -> bytes:
    """Token ids as uint32s. Raises OverflowError or TypeError on anything else."""
    packed = array("I")
    packed.fromlist(token_ids if type(token_ids) is list else list(token_ids))  # quicker than the constructor
    return packed.tobytes()


def root_key(model: str, adapter: str, salt: str) -> int:
    """The parent of block 0. It keeps models, LoRA adapters and cache salts apart."""
    key = _adapter_key(model, adapter)
    return xxh3_64_intdigest(salt.encode(errors="surrogatepass") if salt else b"", key)


@lru_cache(maxsize=256)
def _adapter_key(model: str, adapter: str) -> int:
    key = xxh3_64_intdigest(model.encode(errors="surrogatepass"))
    return xxh3_64_intdigest(adapter.encode(errors="surrogatepass"), key)


def chain(parent: int, tokens: bytes, block_size: int) -> list[int]:
    """One key for each full block of packed tokens."""
    blocks, keys = len(tokens) // (width := block_size * TOKEN_BYTES), [parent]
    # The list feeds itself: each key is the seed of the next. A loop in Python takes three times as long.
    keys.extend(
        map(xxh3_64_intdigest, map(_FIRST, _cutter(width)(memoryview(tokens)[: blocks * width])), keys)
    )
    del keys[0]
    return keys


@lru_cache(maxsize=16)
def _cutter(width: int) -> Callable[[memoryview], Iterator[tuple[bytes]]]:
    return Struct(f"{width}s").iter_unpack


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
    # From another API's form. Its tokens say nothing of the chat template, and its usage cannot be put right.
    converted: bool = field(default=False, compare=False)
    # By model, adapter and block size. A chain may be only begun.
    _keys: dict[tuple[str, str, int], list[int]] = field(default_factory=dict, repr=False, compare=False)
    # The last that was asked for, with its model and block size. Each worker's view asks again.
    _last: tuple[list[int], str, int] = field(default=([], "", 0), repr=False, compare=False)
    length: int = field(init=False)
    total_tokens: int = field(init=False)  # with the batched ones

    def __post_init__(self) -> None:
        self.length = len(self.tokens) // TOKEN_BYTES
        self.total_tokens = self.length + self.batched_tokens

    def token_ids(self, count: int) -> list[int]:
        return array("I", self.tokens[: count * TOKEN_BYTES]).tolist()

    def prefix(self, length: int, more: bytes = b"") -> "Prompt":
        """Its first tokens, and `more`. All must be exact."""
        keys = {kind: keys[: length // kind[2]] for kind, keys in list(self._keys.items())}
        tokens = self.tokens[: length * TOKEN_BYTES] + more
        return Prompt(tokens, len(tokens) // TOKEN_BYTES, self.adapter, self.salt, _keys=keys)

    def keys(self, model: str, block_size: int) -> list[int]:
        """The chain for workers of this base model and block size, computed once."""
        keys, last_model, last_size = self._last
        if block_size == last_size and model == last_model:
            return keys
        keys = self._keys.get(kind := (model, self.adapter, block_size)) or []
        if len(keys) < self.length // block_size:
            done = len(keys) * block_size * TOKEN_BYTES
            parent = keys[-1] if keys else root_key(model, self.adapter, self.salt)
            keys += chain(parent, self.tokens[done:], block_size)
            self._keys[kind] = keys
        self._last = keys, model, block_size
        return keys

    def exact_keys(self, model: str, block_size: int) -> list[int]:
        keys = self.keys(model, block_size)
        return keys if self.exact == self.length else keys[: self.exact // block_size]
