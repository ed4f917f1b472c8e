"""A simulated fleet's shape, and the links between its workers."""

from collections import Counter
from dataclasses import dataclass, field, replace

from kvrouter.fleet.worker import Role
from kvrouter_loadtest.engine import EngineConfig, Link, VirtualClock

# Of a link's nominal rate, what is left for KV.
LINK_EFFICIENCY = 0.8


@dataclass(frozen=True, slots=True)
class Fleet:
    engine: EngineConfig = field(default_factory=EngineConfig)
    workers: int = 0  # colocated
    prefill: int = 0
    decode: int = 0
    any: int = 0
    always_split: bool = False
    replicas: int = 1  # of the router, which get the requests in turn
    gpus_per_node: int = 8
    # Into each worker from its own node, and into each node from the others.
    node_gbps: float = 3600.0
    gbps: float = 400.0

    @property
    def roles(self) -> list[Role]:
        counts = self.workers, self.prefill, self.decode, self.any
        return [role for role, count in zip(Role, counts, strict=True) for _ in range(count)]

    @property
    def gpus(self) -> int:
        return len(self.roles) * self.engine.tensor_parallel_size

    def describe(self) -> str:
        roles = " + ".join(f"{count} {role}" for role, count in Counter(self.roles).items())
        engine = self.engine
        return (
            f"{roles} workers, {engine.model.name} on {engine.tensor_parallel_size} x {engine.gpu.name} each"
        )

    def with_budget(self, tokens: int) -> "Fleet":
        sequences = min(self.engine.max_num_seqs, tokens)  # each takes a token of the budget
        return replace(
            self, engine=replace(self.engine, max_num_batched_tokens=tokens, max_num_seqs=sequences)
        )


class Network:
    """Workers fill the nodes in order. Transfers into one worker or node share its link."""

    def __init__(self, fleet: Fleet, clock: VirtualClock) -> None:
        self._fleet, self._clock = fleet, clock
        self._per_node = max(1, fleet.gpus_per_node // fleet.engine.tensor_parallel_size)
        self._links: dict[tuple[bool, int], Link] = {}

    def link(self, source: int, target: int) -> Link:
        local = source // self._per_node == target // self._per_node
        key = (local, target if local else target // self._per_node)
        if key not in self._links:
            gbps = self._fleet.node_gbps if local else self._fleet.gbps
            self._links[key] = Link(self._clock, gbps * 1e9 / 8 * LINK_EFFICIENCY)
        return self._links[key]

    def busiest(self, seconds: float) -> float:
        """The share of that time for which the busiest link was in use."""
        busy = max((link.bytes_sent / link.bytes_per_second for link in self._links.values()), default=0.0)
        return busy and busy / seconds
