"""A fleet, its traffic and what goes wrong, and one policy's run through them."""

from dataclasses import dataclass

from kvrouter import Policy
from kvrouter_loadtest.reports.measures import Outcome
from kvrouter_loadtest.simulator import Client, Fleet, Simulation
from kvrouter_loadtest.simulator.disturbances import Disturbance
from kvrouter_loadtest.workloads.workload import Workload

Played = list[tuple[Client, Outcome]]


@dataclass(frozen=True)
class Scenario:
    fleet: Fleet
    workload: Workload
    clients: tuple[Client, ...]  # one for each session
    slowness: tuple[float, ...] = ()  # of the first workers
    disturbances: tuple[Disturbance, ...] = ()
    description: str = ""

    def build(self, policy: Policy) -> Simulation:
        simulation = Simulation(self.workload, self.fleet, policy, self.clients)
        for worker, slowness in zip(simulation.workers, self.slowness, strict=False):
            worker.engine.slowness = slowness
        for disturbance in self.disturbances:
            disturbance.arrange(simulation)
        return simulation

    def play(self, policy: Policy) -> Played:
        simulation = self.build(policy)
        outcomes = simulation.run().outcomes
        return list(zip(simulation.sent_by, outcomes, strict=True))


def attainment(played: Played) -> float:
    """Each request is judged by its own client's targets. One with none need only be served."""
    return sum(client.slo.met_by(outcome) for client, outcome in played) / len(played)
