"""Speculative decoding: each step checks a few draft tokens for every sequence, and keeps those accepted."""

import random

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from kvrouter_loadtest.engine.sequence import Sequence

MAX_SPECULATIVE_TOKENS = 15


class SpeculativeConfig(Struct, frozen=True):
    """These keys of vLLM's --speculative-config. With no real drafter, the acceptance has to be given."""

    num_speculative_tokens: int
    # The mean tokens of a step, varying as little as it can.
    synthetic_acceptance_length: float | None = None
    # Or for each draft token, the chance that it and all before it are accepted.
    synthetic_acceptance_rates: tuple[float, ...] | None = None
    # Only for the commands that `plan` prints.
    method: str | None = None
    model: str | None = None

    def __post_init__(self) -> None:
        drafts = self.num_speculative_tokens
        length = self.synthetic_acceptance_length
        rates = self.synthetic_acceptance_rates
        if not 1 <= drafts <= MAX_SPECULATIVE_TOKENS:
            raise ValueError(f"num_speculative_tokens must be from 1 to {MAX_SPECULATIVE_TOKENS}")
        if (length is None) == (rates is None):
            raise ValueError("give one of synthetic_acceptance_length and synthetic_acceptance_rates")
        if length is not None and not 1 <= length <= drafts + 1:
            raise ValueError(f"synthetic_acceptance_length must be from 1 to {drafts + 1}")
        if rates is None:
            return
        if len(rates) != drafts:
            raise ValueError(f"synthetic_acceptance_rates needs {drafts} rates, one for each draft token")
        if not all(0 <= rate <= 1 for rate in rates) or list(rates) != sorted(rates, reverse=True):
            raise ValueError("synthetic_acceptance_rates must be from 0 to 1, and never rise")

    @property
    def acceptance_rates(self) -> tuple[float, ...]:
        if self.synthetic_acceptance_length is None:
            return self.synthetic_acceptance_rates or ()
        accepted = self.synthetic_acceptance_length - 1
        return tuple(min(max(accepted - position, 0), 1) for position in range(self.num_speculative_tokens))


class SpeculativeBatch:
    """Stands in for a DecodeBatch. Its sequences do not keep in step, so every step visits them all."""

    quiet_steps = 1

    def __init__(self, config: SpeculativeConfig) -> None:
        # By admission number, oldest first.
        self.sequences: dict[int, Sequence] = {}
        self.context_tokens = 0
        self._rates = config.acceptance_rates
        self._randoms: dict[int, random.Random] = {}

    def add(self, sequence: Sequence) -> None:
        self.sequences[sequence.admission] = sequence
        self.context_tokens += sequence.computed
        # Seeded by its tokens, so that its luck is the same wherever and whenever it runs.
        seed = xxh3_64_intdigest(sequence.tokens, len(sequence.token_times))
        self._randoms[sequence.admission] = random.Random(seed)

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence.admission]
        del self._randoms[sequence.admission]
        self.context_tokens -= sequence.computed

    def advance(self, step_ends: list[float]) -> list[Sequence]:
        """Record one step. Returns the sequences that it ran."""
        for admission, sequence in self.sequences.items():
            luck = self._randoms[admission].random()
            accepted = len([rate for rate in self._rates if luck < rate])
            tokens = min(1 + accepted, sequence.output_length - len(sequence.token_times))
            sequence.token_times.extend(step_ends * tokens)
            sequence.accepted_drafts += tokens - 1
            sequence.computed += tokens
            self.context_tokens += tokens
        return list(self.sequences.values())
