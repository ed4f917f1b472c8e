"""When a conversation's client tries a turn again. It is the openai client's rule, simulated or live."""

import random

# As in both the openai and the anthropic client.
MAX_RETRIES = 2
FIRST_BACKOFF_SECONDS = 0.5
# The openai client gives up on a longer Retry-After. The anthropic client obeys any.
MAX_RETRY_AFTER_SECONDS = 120.0


def retry_delay(
    retries: int, retry_after: float, max_retry_after: float = MAX_RETRY_AFTER_SECONDS
) -> float | None:
    """After so many retries and one more failure. None if it gives up. `retry_after` is 0 if none came."""
    if retries >= MAX_RETRIES or retry_after > max_retry_after:
        return None
    if retry_after:
        return retry_after
    return FIRST_BACKOFF_SECONDS * 2.0**retries * random.uniform(0.75, 1)
