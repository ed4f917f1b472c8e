"""Speculative decoding in the simulator, and its option."""

import argparse
import json
import shlex

import pytest

from benchmarks.goodput.speculation import DRAFTERS, engine_with
from kvrouter_loadtest.commands.options.engine import add_engine_options, engine_from
from kvrouter_loadtest.generators import RandomShape, generate
from kvrouter_loadtest.planner.launch import launch_commands
from kvrouter_loadtest.reports.measures import Slo, summarize
from kvrouter_loadtest.simulator import Fleet, Simulation
from kvrouter_policies.goodput import Goodput

SLO = Slo(3, 0.05)


def run(tokens):
    workload = generate(RandomShape(8000, 200), 8, 50)
    fleet = Fleet(engine_with(DRAFTERS[tokens]), workers=2)
    simulation = Simulation(workload, fleet, Goodput(), SLO)
    attainment = summarize(simulation.run().outcomes, SLO).attainment
    return attainment, [worker.tokens_per_step for worker in simulation.workers]


def test_three_tokens_an_event_keep_the_attainment_of_one():
    plain, learned = run("1")
    assert 0.8 < plain < 0.97 and learned == [1, 1]
    for tokens in ("3", "1-5"):
        attainment, learned = run(tokens)
        assert attainment >= plain - 0.02 and learned == pytest.approx([3, 3], rel=0.04)


def engine(config):
    add_engine_options(parser := argparse.ArgumentParser())
    return engine_from(parser.parse_args(["--speculative-config", json.dumps(config)]))


def test_a_planned_worker_gets_the_drafter_without_the_synthetic_acceptance():
    drafter = {"method": "ngram", "num_speculative_tokens": 4}
    fleet = Fleet(engine({**drafter, "synthetic_acceptance_length": 3}), workers=1)
    words = shlex.split(launch_commands(fleet, SLO, None)["worker-1"])
    assert json.loads(words[words.index("--speculative-config") + 1]) == drafter


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({}, "give one of"),
        ({"num_speculative_tokens": 0}, "from 1 to 15"),
        ({"synthetic_acceptance_length": 4}, "from 1 to 3"),
        ({"synthetic_acceptance_rates": [0.5]}, "needs 2 rates"),
        ({"synthetic_acceptance_rates": [0.5, 0.9]}, "never rise"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, cause, capsys):
    with pytest.raises(SystemExit):
        engine({"num_speculative_tokens": 2, **config})
    assert cause in capsys.readouterr().err
