"""What a response that is not a success tells the openai client about trying again."""

import time
from collections.abc import Mapping
from email.utils import mktime_tz, parsedate_tz

_PASSING_STATUSES = (408, 409, 429)


def read_retry_after(status: int, headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, 0 if it names none, or None if it is final. Header names are in lower case."""
    advice = headers.get("x-should-retry")
    may_pass = status in _PASSING_STATUSES or status >= 500
    if advice == "false" or not (may_pass or advice == "true"):
        return None
    seconds = _named_seconds(headers)
    return seconds if seconds > 0 else 0.0


def _named_seconds(headers: Mapping[str, str]) -> float:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        try:
            return float(headers[name]) / per_second
        except (KeyError, ValueError):
            continue
    date = parsedate_tz(headers.get("retry-after", ""))
    if date is None:
        return 0.0
    try:
        return mktime_tz(date) - time.time()
    except (ValueError, OverflowError):
        return 0.0
