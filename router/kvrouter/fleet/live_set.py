"""What the live conversations on one worker need it to keep."""

from collections import Counter
from collections.abc import Hashable


class LiveSet:
    def __init__(self) -> None:
        self.tokens = 0  # of their latest prompts; a prefix that several share counts once
        self._members: dict[Hashable, tuple[int, int, int]] = {}
        self._sharers: Counter[int] = Counter()  # by the last key of such a prefix

    def __len__(self) -> int:
        return len(self._members)

    def add(self, conversation: Hashable, tokens: int, shared_tokens: int, shared_key: int) -> None:
        self._members[conversation] = (tokens, shared_tokens, shared_key)
        self.tokens += tokens
        if self._sharers[shared_key]:
            self.tokens -= shared_tokens
        self._sharers[shared_key] += 1

    def remove(self, conversation: Hashable) -> None:
        tokens, shared_tokens, shared_key = self._members.pop(conversation)
        self.tokens -= tokens
        self._sharers[shared_key] -= 1
        if self._sharers[shared_key]:
            self.tokens += shared_tokens
        else:
            del self._sharers[shared_key]
