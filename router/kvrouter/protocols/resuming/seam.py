"""Where a continuation's text meets the text that the client already has."""

from collections.abc import Sequence


class NotResumable(Exception):
    """The message is a fixed phrase, safe to log and to show."""


class Diverged(Exception):
    """The continuation did not repeat what it was to repeat. The client has got nothing of it."""


class Seam:
    def __init__(self, shown: str, repeated: str, stops: Sequence[str], *, in_reasoning: bool) -> None:
        """`shown` is the text of the answer's last part. Its end, `repeated`, is generated again."""
        self._owed = repeated
        self._stops = stops
        self._in_reasoning = in_reasoning
        self._reach = max(map(len, stops), default=0)
        self._before = shown[max(len(shown) - self._reach, 0) :]
        self._after = ""
        self._has_text = False

    def new_text(self, text: str, *, is_reasoning: bool) -> str:
        """What the client lacks of a continuation's text. Raises Diverged or NotResumable."""
        if not text:
            return text
        # Not every parser finds in the prompt whether reasoning is under way.
        if is_reasoning != self._in_reasoning and not self._has_text:
            raise NotResumable("the worker may have lost track of its reasoning")
        self._has_text = True
        if self._owed:
            size = min(len(text), len(self._owed))
            if is_reasoning != self._in_reasoning or text[:size] != self._owed[:size]:
                raise Diverged
            self._owed = self._owed[size:]
            text = text[size:]
        if len(self._after) <= self._reach:
            self._after += text
            self._check_stops()
        return text

    def end_text(self) -> None:
        """Something else follows. Raises Diverged."""
        if self._owed:
            raise Diverged

    def _check_stops(self) -> None:
        """The worker looks for them only in what it has generated itself."""
        if any(stop in self._before + self._after for stop in self._stops):
            raise NotResumable("a stop string began before its worker failed")
