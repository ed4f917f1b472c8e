"""Pairing by nodes and links, on workers that differ."""

import math
from dataclasses import replace

import pytest

from kvrouter import SLO
from kvrouter.fleet.topology import MIN_BAR_SECONDS
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.generators import RandomShape, generate
from kvrouter_loadtest.reports.measures import Slo, summarize
from kvrouter_loadtest.simulator import Fleet, Simulation, simulate
from kvrouter_policies.goodput import Goodput
from tests.routing.core import Core
from tests.support.stage import ids

ENGINE = EngineConfig(block_size=256)


def two_nodes():
    return Core("prefill", "prefill", "decode", "decode", nodes="abba", always_split=True)


@pytest.mark.parametrize("slo", [None, SLO(ttft=3, tpot=0.05)])
def test_kv_stays_on_its_node(slo):
    core = two_nodes()
    assert sorted(core.place(ids(20_000, seed), slo=slo) for seed in (1, 2)) == [[0, 3], [1, 2]]


def test_blocks_that_the_decoder_has_need_not_move_and_transfers_share_a_link():
    core = two_nodes()
    source, far = core.workers[0], core.workers[2]
    request = core.submit(ids(20_000, 1), only=1)
    alone = far.transfer_seconds(request, source)
    assert alone > 3 * core.workers[3].transfer_seconds(request, source)
    core.workers[1].healthy = core.workers[3].healthy = False
    core.registry.describe(far, far.entry)
    other = core.submit(ids(20_000, 2))
    assert far.transfer_seconds(request, source) > 1.3 * alone
    core.scheduler.release(other)
    core.cache(ids(15_000, 1), only=2)
    assert far.transfer_seconds(request, source) < alone / 2


def test_a_failed_pair_is_avoided_for_ever_longer_and_its_workers_are_not():
    core = two_nodes()
    source, decoder = core.workers[0], core.workers[3]
    core.cache(ids(20_000, 1), only=0)
    for seconds in (MIN_BAR_SECONDS, 2 * MIN_BAR_SECONDS):
        core.registry.bar(source, decoder, core.now)
        core.wait(seconds - 1)
        request = core.submit(ids(20_000, 1))
        assert (request.plan.prefill.worker, request.plan.answer.worker) == (source, core.workers[2])
        assert decoder.transfer_seconds(request, source) == math.inf
        core.scheduler.release(request)
        core.wait(1)
        assert decoder.transfer_seconds(request, source) < math.inf


def test_knowing_the_nodes_cuts_the_ttft_over_a_slow_link():
    fleet = Fleet(ENGINE, prefill=2, decode=2, always_split=True, gpus_per_node=2, gbps=25, spread=True)
    workload, slo = generate(RandomShape(8000, 100), 2, 60), Slo(3, 0.05)
    aware, blind = (
        summarize(simulate(workload, replace(fleet, labelled=known), Goodput(), slo).outcomes, slo).ttft.mean
        for known in (True, False)
    )
    assert aware < 0.8 * blind


def test_a_links_real_speed_is_learned():
    fleet = Fleet(ENGINE, prefill=1, decode=1, always_split=True, gpus_per_node=1, gbps=400)
    simulation = Simulation(generate(RandomShape(8000, 20), 1, 60), fleet, Goodput(), Slo())
    simulation._network._fleet = replace(fleet, gbps=40)
    simulation.run()
    true = 8000 * ENGINE.model.kv_bytes_per_gpu(1) * 8 / 32e9
    assert simulation.workers[1].ledger.latency.transfer(8000, 1) == pytest.approx(true, rel=0.25)


def test_a_slow_worker_with_a_small_cache_gets_its_smaller_share():
    workload, slo = generate(RandomShape(4000, 200), 7, 90), Slo(3, 0.05)
    simulation = Simulation(workload, Fleet(ENGINE, workers=2), Goodput(), slo)
    fast, slow = simulation.workers
    gpu = replace(ENGINE.gpu, flops=ENGINE.gpu.flops / 3, bytes_per_second=ENGINE.gpu.bytes_per_second / 2)
    slow.engine.__init__(
        replace(ENGINE, gpu=gpu, cache_tokens=102_400), simulation.clock, on_events=slow._publish
    )
    slow.cache.capacity_tokens = 102_400
    assert summarize(simulation.run().outcomes, slo).attainment > 0.97
    assert 0 < slow.counters.legs["whole"] < fast.counters.legs["whole"] / 2
