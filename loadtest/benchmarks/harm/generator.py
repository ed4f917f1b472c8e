"""Seeded scenarios. Every choice is drawn by itself, so that odd combinations come up too."""

import math
import random
from dataclasses import replace
from itertools import count, islice

from benchmarks.harm.scenario import Scenario
from kvrouter_loadtest.engine import EngineConfig, SpeculativeConfig
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Client, Fleet
from kvrouter_loadtest.simulator.disturbances import Disturbance, ForeignLoad, Join, Leave, Stall
from kvrouter_loadtest.workloads.chat_sessions import LogNormal
from kvrouter_loadtest.workloads.workload import Session, Turn, Workload

BLOCK_SIZE = 256
# No length is more than this many medians.
MAX_MEDIANS = 3
# Traffic lasts this long, within the bounds below, which keep a run to about a second.
SECONDS = 45
MIN_REQUESTS = 200
MAX_REQUESTS = 1200
MAX_TOKENS = 5_000_000
LOW_LOAD = 0.25
# Times what a long prompt, and a step, take on an idle worker.
_TARGETS = {"tight": (5, 4), "usual": (15, 7), "loose": (100, 30), "impossible": (0.1, 0.5)}


class Generated:
    """One seed's fleet and requests, which can be offered in three ways."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        rng = random.Random(seed)
        self._prompt = round(_log_uniform(rng, 20, 40_000))
        self._answer = round(_log_uniform(rng, 2, 1000))
        self._shared = rng.choice([0, 0, 0.5, 0.9])  # of the median prompt
        self._engine = self._draw_engine(rng)
        self._slowness = _draw_slowness(rng, round(_log_uniform(rng, 0.7, 64.4)))
        self._arrivals = rng.choice(["steady", "bursty", "closed loop"])
        self._load = rng.choice([0.5, 0.7, 0.9, 1.1, 1.5])
        self._worker_rate = 1 / self._seconds_each()
        self._limit = sum(self._worker_rate / slowness for slowness in self._slowness)
        self._turns = self._draw_turns(rng)
        self._kinds = [rng.choice([*_TARGETS, "usual", "none"]) for _ in range(rng.choice([1, 1, 2, 3]))]
        self._classes = [self._draw_class(rng, kind) for kind in self._kinds]
        self._clients = tuple(rng.choice(self._classes) for _ in self._turns)
        self._disturbances = self._draw_disturbances(rng)

    def as_drawn(self) -> Scenario:
        rng = random.Random(self._seed)
        rate = self._load * self._limit
        if self._arrivals == "steady":
            sessions = self._in_bursts(rng, rate, 1)
        elif self._arrivals == "bursty":
            sessions = self._in_bursts(rng, rate, len(self._turns) // rng.choice([1, 4, 16]))
        else:
            sessions = self._closed_loop()
        return replace(self._scenario(sessions), disturbances=self._disturbances)

    def at_low_load(self) -> Scenario:
        sessions = self._in_bursts(random.Random(self._seed), LOW_LOAD * self._limit, 1)
        return self._scenario(sessions[: max(MIN_REQUESTS, len(sessions) // 2)])

    def with_full_queue(self) -> Scenario:
        """All requests at once, with no queue timeout, so that every policy does the same work."""
        scenario = self._scenario([Session(0, (turn,)) for turn in self._turns])
        patient = {each: replace(each, max_wait=1e6) for each in self._classes}
        return replace(scenario, clients=tuple(patient[client] for client in scenario.clients))

    def _scenario(self, sessions: list[Session]) -> Scenario:
        fleet = Fleet(self._engine, workers=len(self._slowness))
        workload = Workload(tuple(sessions), BLOCK_SIZE)
        clients = self._clients[: len(sessions)]
        return Scenario(fleet, workload, clients, self._slowness, description=self._describe())

    def _describe(self) -> str:
        events = [type(each).__name__ for each in self._disturbances]
        parts = [
            f"{len(self._slowness)} workers",
            f"{self._prompt} + {self._answer} tokens",
            f"{self._arrivals} at {self._load}",
            "/".join(self._kinds),
            *dict.fromkeys(events),
        ]
        return ", ".join(parts)

    # The fleet.

    def _draw_engine(self, rng: random.Random) -> EngineConfig:
        budget = rng.choice([8192, 8192, 2048, 512])
        engine = EngineConfig(
            block_size=BLOCK_SIZE,
            max_num_batched_tokens=budget,
            max_num_seqs=min(rng.choice([1024, 256, 32, 8]), budget // 2),
        )
        if rng.random() < 0.25:
            longest = MAX_MEDIANS * (self._prompt + self._answer) + BLOCK_SIZE
            engine = replace(engine, cache_tokens=min(4 * longest, engine.num_blocks * BLOCK_SIZE))
        if rng.random() < 0.2:
            drafter = SpeculativeConfig(3, synthetic_acceptance_rates=(0.8, 0.6, 0.4))
            engine = replace(engine, speculative_config=drafter)
        return engine

    def _batch(self) -> float:
        """The most requests that a worker is expected to run at once."""
        engine = self._engine
        tokens = self._prompt + self._answer + BLOCK_SIZE / 2
        return min(engine.max_num_seqs, engine.num_blocks * BLOCK_SIZE / tokens, 128)

    def _seconds_each(self) -> float:
        """Of a full worker's time, for one request. It is a rough guide to the fleet's limit."""
        engine = self._engine
        new = self._prompt - self._shared_blocks() * BLOCK_SIZE
        prefill = engine.costs.step(new, new * (self._prompt - new / 2), 0) - engine.costs.step(0, 0, 0)
        batch = round(self._batch())
        step = engine.costs.step(batch * engine.decode_width, 0, batch * self._prompt)
        steps = self._answer / engine.tokens_per_step / batch + new / engine.max_num_batched_tokens
        # A mean length is above the median.
        return 1.2 * (max(prefill, new * engine.costs.linear_per_token) + steps * step)

    def _draw_disturbances(self, rng: random.Random) -> tuple[Disturbance, ...]:
        workers = len(self._slowness)
        seconds = len(self._turns) / (self._load * self._limit)
        drawn: list[Disturbance] = []
        if rng.random() < 0.2:
            for worker in range(math.ceil(workers / 2)):
                rate = 0.4 * self._worker_rate / self._slowness[worker]
                drawn.append(ForeignLoad(worker, rate, seconds, self._prompt, self._answer))
        if rng.random() < 0.2:
            drawn.append(Stall(rng.randrange(workers), rng.random() * seconds, rng.choice([1, 5, 10])))
        if rng.random() < 0.2 and workers > 1:
            drawn.append(Join(workers - 1, rng.random() * seconds))
        if rng.random() < 0.2 and workers > 2:
            drawn.append(Leave(0, rng.random() * seconds))
        return tuple(drawn)

    # The traffic.

    def _shared_blocks(self) -> int:
        return int(self._shared * self._prompt) // BLOCK_SIZE

    def _draw_turns(self, rng: random.Random) -> list[Turn]:
        most = min(MAX_REQUESTS, MAX_TOKENS / (self._prompt + 5 * self._answer))
        requests = max(MIN_REQUESTS, round(min(SECONDS * self._load * self._limit, most)))
        ids = count()
        prefixes = [tuple(islice(ids, self._shared_blocks())) for _ in range(rng.choice([1, 4, 32]))]
        spread = rng.choice([0.1, 0.5, 1.0])
        prompts = LogNormal(self._prompt, spread, MAX_MEDIANS * self._prompt)
        answers = LogNormal(self._answer, spread, MAX_MEDIANS * self._answer)
        turns = []
        for _ in range(requests):
            prompt = prompts.tokens(rng)
            blocks = math.ceil(prompt / BLOCK_SIZE)
            prefix = rng.choice(prefixes)[: blocks - 1]
            turns.append(Turn(prompt, answers.tokens(rng), (*prefix, *islice(ids, blocks - len(prefix)))))
        return turns

    def _draw_class(self, rng: random.Random, kind: str) -> Client:
        slo = Slo()
        if kind in _TARGETS:
            costs = self._engine.costs
            slowness = sum(self._slowness) / len(self._slowness)
            prefill = slowness * costs.step(self._prompt, self._prompt**2 / 2, 0)
            step = slowness * costs.step(1, 0, self._prompt)
            prefills, steps = _TARGETS[kind]
            slo = Slo(prefills * max(prefill, 4 * step), steps * step)
            if rng.random() < 0.3:
                slo = replace(slo, itl=2 * slo.tpot)
        return Client(
            slo,
            priority=rng.choice([-1, 0, 0, 1]),
            streamed=rng.random() < 0.8,
            plain=rng.random() < 0.8,
            max_tokens=rng.choice([None, MAX_MEDIANS * self._answer]),
        )

    def _in_bursts(self, rng: random.Random, rate: float, size: int) -> list[Session]:
        """A burst of so many requests comes ten times as fast as the mean rate. Bursts of one are Poisson."""
        sessions = []
        start = 0.0
        for number, turn in enumerate(self._turns):
            if number and number % size == 0:
                start += rng.expovariate(rate / size / 0.9)
            start += 0.1 / rate
            sessions.append(Session(start, (turn,)))
        return sessions

    def _closed_loop(self) -> list[Session]:
        """Each client sends its next request when its last has ended."""
        clients = round(self._load**2 * self._batch() * len(self._slowness))
        clients = min(max(clients, 1), len(self._turns) // 3)
        return [Session(0.001 * each, tuple(self._turns[each::clients])) for each in range(clients)]


def _draw_slowness(rng: random.Random, workers: int) -> tuple[float, ...]:
    fleet = rng.choice([0.5, 1, 1, 4])
    speeds = rng.choice([[1.0], [1.0], [1.0, 1.5], [1.0, 1.0, 3.0]])
    return tuple(fleet * rng.choice(speeds) for _ in range(workers))


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
