"""Times a worker's prefills and decode steps. Probes grow until they take too long on that worker."""

import asyncio
import math
import random
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from statistics import fmean, median

from kvrouter.errors import InputError
from kvrouter_loadtest.engine.calibration.fit import Decode, Prefill, Probe
from kvrouter_loadtest.engine.calibration.worker import LiveWorker
from kvrouter_loadtest.reports.measures import Outcome
from kvrouter_loadtest.workloads.workload import WORD_IDS

SHORT_PROMPT = 16
LONGEST_PROMPT = 32768
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128)
MIN_MODEL_LEN = 1024
# The most that one probe should spend on its prompts, and on decoding.
PREFILL_SECONDS = 20.0
DECODE_SECONDS = 2.0
_MIN_STEPS = 24
_MAX_STEPS = 256
_ROUNDS = 5


class Prober:
    """`patience` scales the time that a probe may take."""

    def __init__(self, worker: LiveWorker, on_probe: Callable[[str], object], patience: float = 1.0) -> None:
        self.probes: list[Probe] = []
        self._worker = worker
        self._on_probe = on_probe
        self._prefill_seconds = PREFILL_SECONDS * patience
        self._decode_seconds = DECODE_SECONDS * patience
        self._room = min(worker.max_model_len, worker.cache_tokens)
        if self._room < MIN_MODEL_LEN:
            raise InputError(f"the worker takes {self._room:,} tokens, and the probes need {MIN_MODEL_LEN:,}")
        self._tokens_per_second = 0.0
        self._step_seconds = 0.0

    async def run(self, budget: int | None) -> int | None:
        """Returns the step budget: the one given, or else the one seen, if any."""
        self._on_probe("Warming up")
        await self._worker.ask(_prompt(128), 8)
        self._step_seconds = (await self._worker.ask(_prompt(SHORT_PROMPT), 8)).tpot
        if not self._step_seconds:
            raise InputError("the worker does not stream its answers token by token")
        await self._prefills()
        await self._decodes(SHORT_PROMPT, BATCHES)
        tokens = min(self._affordable_tokens, self._worker.cache_tokens // 2)
        for batch in (2, 8, 32):
            context = min(tokens // batch, self._room // 2, LONGEST_PROMPT // 2)
            if context >= 16 * SHORT_PROMPT:
                await self._decodes(context, (batch // 2, batch))
        return budget or await self._budget()

    @property
    def _affordable_tokens(self) -> int:
        return int(self._tokens_per_second * self._prefill_seconds)

    async def _prefills(self) -> None:
        """In rounds, so that a slow spell does not fall on one length alone."""
        times: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
        lengths = [SHORT_PROMPT]
        block_size = self._worker.block_size
        for number in range(_ROUNDS):
            for length in lengths:  # which the first round extends
                self._on_probe(f"Prefill of {length:,} tokens, round {number + 1}")
                prompt = _prompt(length)
                times[length, 0].append((await self._worker.ask(prompt)).ttft)
                self._tokens_per_second = length / median(times[length, 0])
                longest = min(self._room - 1, LONGEST_PROMPT, max(self._affordable_tokens, 512))
                if number == 0 and 2 * length <= longest:
                    lengths.append(2 * length)
            # A few tokens after a long hit tell attention's cost from the linear layers'.
            new = min(length // 4, 512)
            cached = (length - new) // block_size * block_size
            if cached and self._worker.prefix_caching:
                times[new, cached].append((await self._worker.ask(prompt[:cached] + _prompt(new))).ttft)
            if sum(map(sum, times.values())) > 2 * self._prefill_seconds:
                break
        self.probes += [Prefill(*shape, median(seconds)) for shape, seconds in times.items()]

    async def _decodes(self, context: int, batches: tuple[int, ...]) -> None:
        prompts: list[list[int]] = []
        seconds = self._step_seconds
        for batch in batches:
            spare = self._worker.cache_tokens // batch - context - self._worker.block_size
            steps = min(max(int(self._decode_seconds / seconds), _MIN_STEPS), _MAX_STEPS, spare)
            if steps < _MIN_STEPS:
                return
            self._on_probe(f"Decode, {batch} x {context:,} tokens")
            new = [_prompt(context) for _ in range(batch - len(prompts))]
            prompts += new
            if context > SHORT_PROMPT and self._worker.prefix_caching:
                # Cached first, so that all start to decode at about the same time.
                await self._ask_all(new, 1)
            probe = steady_step(await self._ask_all(prompts, steps), context)
            if not probe:
                return  # they did not overlap, so the batch is over --max-num-seqs
            self.probes.append(probe)
            seconds = probe.seconds
            if seconds * _MIN_STEPS > self._prefill_seconds / 3:
                return

    async def _budget(self) -> int | None:
        """Each step of a long prefill stalls an answer that is streaming beside it."""
        most = min(self._room, 2 * self._affordable_tokens, LONGEST_PROMPT)
        # Short of a power of two, to leave room for that answer.
        length = 2 ** int(math.log2(max(most, 512))) * 15 // 16
        self._on_probe(f"Step budget, from a prompt of {length:,} tokens")
        lead = 0.1 + 8 * self._step_seconds
        steps = min(int(2 * lead / self._step_seconds) + length // 256 + _MIN_STEPS, self._room // 2)

        async def interrupt() -> Outcome:
            await asyncio.sleep(lead)
            return await self._worker.ask(_prompt(length))

        answer, prefill = await asyncio.gather(self._worker.ask(_prompt(SHORT_PROMPT), steps), interrupt())
        return budget_from_stalls(answer, prefill, length, self._step_seconds)

    async def _ask_all(self, prompts: list[list[int]], output_tokens: int) -> list[Outcome]:
        return await asyncio.gather(*(self._worker.ask(prompt, output_tokens) for prompt in prompts))


def steady_step(outcomes: list[Outcome], prompt_length: int) -> Decode | None:
    """From the time in which all of them were decoding, if there was one."""
    start = max(outcome.token_times[0] for outcome in outcomes)
    end = min(outcome.token_times[-1] for outcome in outcomes)
    seconds = []
    contexts = []
    for outcome in outcomes:
        times = outcome.token_times
        first = bisect_right(times, start)
        last = bisect_left(times, end) - 1
        if last - first < _MIN_STEPS // 3:
            return None
        # A busy server sends several tokens in one piece.
        per_piece = outcome.output_tokens / len(times)
        seconds.append((times[last] - times[first]) / (last - first) / per_piece)
        contexts.append(prompt_length + (first + last) / 2 * per_piece)
    return Decode(len(outcomes), round(fmean(contexts)), fmean(seconds))


def budget_from_stalls(answer: Outcome, prefill: Outcome, length: int, step_seconds: float) -> int | None:
    """The power of two that gives as many steps as there were stalls. For one step, it is a lower bound."""
    gaps = [
        later - earlier
        for earlier, later in pairwise(answer.token_times)
        if later > prefill.arrival and earlier < prefill.token_times[0]
    ]
    stalls = [gap for gap in gaps if gap > max(2 * step_seconds, max(gaps) / 8)]
    if sum(stalls) < prefill.ttft / 2:
        return None
    return int(2 ** round(math.log2(length / len(stalls))))


def _prompt(length: int) -> list[int]:
    """Unseeded: a second run must not find the first one's prompts in the cache."""
    return random.Random().choices(WORD_IDS, k=length)
