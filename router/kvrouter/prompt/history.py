"""Spares a conversation's next turn the tokenizing and hashing of its earlier ones.

A tokenizer never merges across a special token, so text cut just before one encodes the same in parts.
"""

from collections import OrderedDict
from threading import Lock

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from kvrouter.blocks import TOKEN_BYTES, Prompt
from kvrouter.prompt.tokenizer import Tokenizer

# Of all prompts kept. A token takes about 7 bytes with its share of the keys.
MAX_TOKENS = 1 << 24
# Less text is tokenized sooner than it is looked up.
MIN_CHARS = 2048
# The last turn ended within so many marks of this one's end.
MAX_LOOKUPS = 16


class History:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, mark: str) -> None:
        """`mark` is a special token that comes with every message."""
        self._tokenizer, self._mark = tokenizer, mark.encode()
        # By the digest of a text up to a mark: a prompt that begins with it, and how many tokens it has.
        self._known: OrderedDict[int, tuple[Prompt, int]] = OrderedDict()
        self._tokens, self._lock = 0, Lock()

    def encode(self, text: str, salt: str) -> Prompt:
        """Salts share nothing here either, or the time saved would tell of another's prompts."""
        data, mark, seed = text.encode(), self._mark, xxh3_64_intdigest(salt.encode(errors="surrogatepass"))
        view, last = memoryview(data), data.rfind(mark, MIN_CHARS)
        # The first is where a system prompt ends, which other conversations share.
        first = data.find(mark, MIN_CHARS) if last > 0 else last
        known, start, length = Prompt(salt=salt), 0, 0
        cut, left = last, MAX_LOOKUPS
        while cut > 0:
            if found := self._take(xxh3_128_intdigest(view[:cut], seed), keep=cut == first):
                (known, length), start = found, cut
                break
            left -= 1
            cut = data.rfind(mark, MIN_CHARS, cut) if left > 0 or cut == first else first
        ends = [end for end in dict.fromkeys((first, last)) if end > start or end == start != first]
        parts, lengths = [], []
        for end in [*ends, len(data)]:
            parts.append(self._tokenizer.pack(str(view[start:end], "utf-8"), False))
            lengths.append(length + sum(map(len, parts)) // TOKEN_BYTES)
            start = end
        prompt = known.prefix(length, b"".join(parts))
        for end, count in zip(ends, lengths, strict=False):
            self._keep(xxh3_128_intdigest(view[:end], seed), prompt, count)
        return prompt

    def _take(self, digest: int, keep: bool) -> tuple[Prompt, int] | None:
        """A turn replaces the one before it."""
        with self._lock:
            if found := self._known.get(digest):
                if keep:
                    self._known.move_to_end(digest)
                else:
                    self._tokens -= self._known.pop(digest)[0].length
            return found

    def _keep(self, digest: int, prompt: Prompt, length: int) -> None:
        with self._lock:
            if digest not in self._known:
                self._known[digest] = prompt, length
                self._tokens += prompt.length
            while self._tokens > MAX_TOKENS:
                self._tokens -= self._known.popitem(last=False)[1][0].length
