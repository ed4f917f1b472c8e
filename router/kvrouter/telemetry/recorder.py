"""Writes traffic down as a Mooncake trace: lengths, times and salted block ids, never text."""

import re
import secrets
import time
from hashlib import blake2b

import msgspec
from xxhash import xxh3_64_intdigest

from kvrouter.blocks import TOKEN_BYTES, chain, root_key
from kvrouter.scheduling.queue import QueuedRequest
from kvrouter.telemetry.appender import Appender
from kvrouter.telemetry.trace_file import open_trace
from kvrouter.telemetry.trace_lines import BLOCK_SIZE

GENERATION_ROUTES = frozenset(
    {
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/cohere/v2/chat",
        "/inference/v1/generate",
    }
)
MAX_TOKENS = 1 << 24
# Stands in for the length of a missing answer, until one has been seen.
FIRST_GUESS_TOKENS = 256

# Generated text cannot match these: inside a JSON string, quotes and line breaks are escaped.
_EVENT = b"\ndata:"
_EMPTY_EVENTS = (b"\ndata: [DONE]", b'"role":"assistant","content":""')
_USAGE = re.compile(rb'"(?:completion|output)_tokens"\s*:\s*(\d{1,7})')
_LONGEST_MATCH = 64


class Tally:
    """Counts an answer's tokens on their way to the client, however the reply is cut into chunks."""

    __slots__ = ("_events", "_tail", "_usage")

    def __init__(self) -> None:
        self._tail, self._events, self._usage = b"\n", 0, 0

    @property
    def tokens(self) -> int:
        """The worker's own figure, or else one for each event."""
        return self._usage or max(self._events, 0)

    def __call__(self, chunk: bytes) -> None:
        if chunk:
            tail, seen = self._tail, self._tail + chunk
            self._events += seen.count(_EVENT) - tail.count(_EVENT)
            for empty in _EMPTY_EVENTS:
                self._events -= seen.count(empty) - tail.count(empty)
            if b'_tokens"' in seen and (figures := _USAGE.findall(seen)):
                self._usage = int(figures[-1])
            self._tail = seen[-_LONGEST_MATCH:]


class Recorder:
    def __init__(self, path: str) -> None:
        """Raises InputError."""
        self._file = open_trace(path)
        self._appender = Appender(self._file)
        # After a restart the trace goes on where it stopped, without the downtime.
        self._origin = time.monotonic() - self._file.last_timestamp / 1000
        # Never stored: without it, nobody can work out the ids of a guessed prompt.
        self._salt = secrets.token_bytes(32)
        self._last_answer = FIRST_GUESS_TOKENS

    @property
    def lost_requests(self) -> int:
        """How many requests this router could not keep in the file."""
        return self._appender.lost

    def record(self, route: str, queued: QueuedRequest, status: int, tokens: int) -> None:
        """Call when a request has ended, with the tokens that its client was sent."""
        # Refusals and failures are load that was offered. A request that is at fault is not.
        invalid = 300 <= status < 500 and status not in (429, 499)
        if invalid or route not in GENERATION_ROUTES or not 0 < queued.prompt.length <= MAX_TOKENS:
            return
        if tokens and status == 200:
            self._last_answer = tokens
        elif not tokens or status >= 500:
            tokens = max(tokens, min(self._last_answer, queued.max_tokens or MAX_TOKENS))
        line = {
            "timestamp": round((queued.arrival - self._origin) * 1000),
            "input_length": queued.prompt.length,
            "output_length": tokens,
            "hash_ids": self._block_ids(queued),
        }
        if status != 200:
            line["status"] = status
        self._appender.add(msgspec.json.encode(line) + b"\n")

    def hand_over(self) -> None:
        """Call when the router starts to drain. The next may then start, and writes once this has closed."""
        self._file.hand_over()

    def close(self) -> None:
        self._appender.close()

    def _block_ids(self, queued: QueuedRequest) -> list[int]:
        prompt = queued.prompt
        root = root_key(queued.model, prompt.adapter, prompt.salt)
        keys = chain(root, prompt.tokens, BLOCK_SIZE)
        if rest := prompt.tokens[len(keys) * BLOCK_SIZE * TOKEN_BYTES :]:
            keys.append(xxh3_64_intdigest(rest, keys[-1] if keys else root))
        # 48 bits stay exact in tools that read every number as a float.
        return [
            int.from_bytes(blake2b(key.to_bytes(8), key=self._salt, digest_size=6).digest()) for key in keys
        ]
