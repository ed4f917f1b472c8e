"""What is compared with what."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from kvrouter import Policy
from kvrouter_loadtest.engine import MODELS, EngineConfig
from kvrouter_loadtest.reports.measures import Slo
from kvrouter_loadtest.simulator import Fleet
from kvrouter_loadtest.simulator.baselines import RIVALS, Capped, Dynamo, LlmD, LMetric
from kvrouter_policies.affinity import CacheAware
from kvrouter_policies.goodput import Goodput

SLOS = {"A": Slo(3, 0.05), "B": Slo(0.5, 0.03, ttft_per_token=1e-4), "C": Slo(5, 0.05, itl=0.1)}
# Coarser than vLLM's blocks, for speed. The traces know prefixes only to 512 tokens.
ENGINE = EngineConfig(block_size=256)
FLEET = Fleet(ENGINE, workers=8)
# A CPU tier of four times the GPU's cache.
TIER_GIB = 4 * ENGINE.num_blocks * ENGINE.block_size * ENGINE.model.kv_bytes_per_token / 2**30
TIERED = replace(FLEET, engine=replace(ENGINE, kv_offloading_size=TIER_GIB))
TIER = "CPU tier"
SHARING = replace(TIERED, shares_tiers=True)
# In hindsight: about the 92nd, 93rd and 95th percentile of each trace's judged prompts.
CAPS = (31_300, 33_000, 40_300), (42_900, 46_400, 52_000)


@dataclass(frozen=True)
class Contender:
    name: str
    policy: Callable[[], Policy]
    fleet: Fleet
    told_slo: bool = True
    streamed: bool = True
    sees_cpu_tier: bool = True
    model_error: float = 1.0  # of the router's first latency model


@dataclass(frozen=True)
class Side:
    """Its figure is its best contender's. With `chosen_once`, the first seed picks that for all seeds."""

    contenders: Sequence[Contender]
    guess: float  # where the search starts, in req/s
    strict: bool = False
    chosen_once: bool = False


@dataclass(frozen=True)
class Case:
    workload: str
    slo: str
    variant: str = ""
    sides: dict[str, Side] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.workload, self.slo, self.variant)))


def _defaults(fleet: Fleet) -> list[Contender]:
    return [Contender(name, RIVALS[name], fleet) for name in ("lmetric", "llm_d", "dynamo", "sglang")]


_KNOBS: dict[str, Callable[[], Policy]] = {
    "lmetric": LMetric,
    "lmetric, batch + 16": partial(LMetric, 16),
    "llm_d": LlmD,
    "llm_d, prefix 6": partial(LlmD, 6),
    "dynamo, overlap 4": partial(Dynamo, 4),
    "sglang, balance 8": partial(CacheAware, balance_abs_threshold=8),
}


AGENT_RIVALS: dict[str, Callable[[], Policy]] = {
    "llm_d": LlmD,
    "llm_d, prefix 6": _KNOBS["llm_d, prefix 6"],
    "sglang": CacheAware,
    "lmetric": LMetric,
    "dynamo, overlap 4": _KNOBS["dynamo, overlap 4"],
}


def _mooncake(workload: str, slo: str, guess: float, caps: Sequence[int]) -> Case:
    def budgets(name: str, policy: Callable[[], Policy], *tokens: int) -> list[Contender]:
        return [Contender(f"{name}, budget {each}", policy, FLEET.with_budget(each)) for each in tokens]

    tuned = [each for name, policy in _KNOBS.items() for each in budgets(name, policy, 1024, 512)]
    tuned += budgets("lmetric", LMetric, 2048) + budgets("llm_d", LlmD, 2048)
    capped = [
        each
        for cap in caps
        for name in ("lmetric", "llm_d")
        for each in budgets(f"{name}, cap {cap}", partial(_capped, _KNOBS[name], cap), 1024, 512)
    ]
    ours = [Contender("goodput", Goodput, FLEET)]
    usual = {"conversation": 10, "synthetic": 13}[workload]  # the best rival's req/s under SLO A
    sides = {
        "rival": Side(_defaults(FLEET), guess),
        "ours": Side(ours, 2.2 * usual),
        "ours strict": Side(ours, 1.3 * usual, strict=True),
        "tuned rival strict": Side(tuned, 1.2 * usual, strict=True, chosen_once=True),
        "ours tuned strict": Side(
            budgets("goodput", Goodput, 1024, 512, 2048), 1.35 * usual, strict=True, chosen_once=True
        ),
        "capped rival": Side(capped, 2.2 * usual, chosen_once=True),
    }
    return Case(workload, slo, sides=sides)


def _capped(policy: Callable[[], Policy], cap: int) -> Policy:
    return Capped(policy(), cap)


def _duel(
    workload: str, slo: str, guesses: tuple[float, float], variant: str = "", fleet: Fleet = FLEET
) -> Case:
    ours = Side([Contender("goodput", Goodput, fleet)], guesses[1])
    return Case(workload, slo, variant, {"rival": Side(_defaults(fleet), guesses[0]), "ours": ours})


def _coding_agents(slo: str, guesses: tuple[float, float], variant: str = "", fleet: Fleet = FLEET) -> Case:
    """Rivals also get the knobs that favour a hit."""
    rivals = [Contender(name, AGENT_RIVALS[name], fleet) for name in AGENT_RIVALS]
    sides = {
        "rival": Side(rivals, guesses[0]),
        "ours": Side([Contender("goodput", Goodput, fleet)], guesses[1]),
    }
    if variant == TIER:
        sides["ours sharing"] = Side([Contender("goodput", Goodput, SHARING)], 1.15 * guesses[1])
        sides["blind rival"] = Side([replace(each, sees_cpu_tier=False) for each in rivals], guesses[0] / 1.7)
    return Case("coding agents", slo, variant, sides)


def _handicap(variant: str, guess: float, contender: Contender) -> Case:
    """The rivals are those of the plain case."""
    return Case("conversation", "A", variant, {"ours": Side([contender], guess)})


def _shifting() -> Case:
    """Fixed splits run kvrouter's policy too, so that only the roles differ."""
    splits = [
        Contender(f"{n}:{8 - n}", Goodput, Fleet(ENGINE, prefill=n, decode=8 - n, always_split=True))
        for n in (4, 5, 3, 6)
    ]
    ours = Side([Contender("goodput", Goodput, Fleet(ENGINE, any=8))], 24)
    return Case("shifting", "C", sides={"rival": Side(splits, 18), "ours": ours})


def cases() -> list[Case]:
    ours = Contender("goodput", Goodput, FLEET)
    large = replace(FLEET, engine=replace(ENGINE, model=MODELS["Llama-3.1-70B"], tensor_parallel_size=8))
    return [
        *(
            _mooncake("conversation", slo, rate, CAPS[0])
            for slo, rate in zip("ABC", (10, 8.5, 3.5), strict=True)
        ),
        *(_mooncake("synthetic", slo, rate, CAPS[1]) for slo, rate in zip("ABC", (13, 11, 5), strict=True)),
        _coding_agents("A", (1.8, 1.92)),
        _coding_agents("B", (2.1, 2.35)),
        _coding_agents("C", (1.8, 2.15)),
        _coding_agents("A", (3.4, 3.9), TIER, TIERED),
        *(_duel("generated agents", slo, (22, 50)) for slo in SLOS),
        _shifting(),
        _handicap("no SLO set", 9, replace(ours, told_slo=False)),
        _handicap("3 replicas", 24, replace(ours, fleet=replace(FLEET, replicas=3))),
        _handicap("not streamed", 18, replace(ours, streamed=False)),
        _handicap("model 100x slow", 20, replace(ours, model_error=100)),
        _handicap("model 100x fast", 20, replace(ours, model_error=0.01)),
        _duel("short prompts", "A", (95, 100), "2 workers", replace(FLEET, workers=2)),
        _duel("conversation", "A", (1.8, 4.4), "2 workers", replace(FLEET, workers=2)),
        _duel("conversation", "A", (100, 200), "64 workers", replace(FLEET, workers=64)),
        _duel("conversation", "A", (7, 12), "70B", large),
    ]
