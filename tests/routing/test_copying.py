"""When the default policy copies a prefix, and what the contract allows."""

import pytest
from msgspec import structs

from kvrouter import SLO
from kvrouter.scheduling.plans import PrefixCopy
from kvrouter.testing import Fleet, check_policy
from kvrouter_policies.goodput import Goodput
from tests.routing.core import Core
from tests.support.copying import CopiesToTheLast
from tests.support.stage import ids

HOT = ids(16_000)


def drain(core, worker):
    core.registry.describe(worker, structs.replace(worker.entry, draining=True))


def join_a_loaded_fleet(slo):
    """Checks that the new worker serves the hot prefix, and never computes it."""
    fleet = Fleet(Goodput(), any=3)
    *old, new = fleet.workers
    fleet.set_healthy(new, False)
    for worker in old:
        fleet.cache(worker, HOT)
    everyone = []
    for seed in range(1, 50):
        fleet.set_healthy(new, seed > 40)
        everyone.append(fleet.submit(HOT + ids(200, seed), slo))
        fleet.wait(0.02)
        for submitted in everyone:
            if submitted.worker:
                fleet.generate(submitted)
    computed = [flight.new_tokens for flight in new.flights if flight.leg != "decode"]
    assert len(computed) > 1
    assert max(computed) == 200
    assert not any(submitted.warmed_tokens for submitted in everyone if submitted.worker is new)
    return new, everyone


def test_with_an_slo_a_worker_that_joins_gets_the_hot_prefix_by_one_copy():
    new, everyone = join_a_loaded_fleet(SLO(ttft=2, tpot=0.025))
    assert [each.copied_to for each in everyone if each.copied_to] == [new]


def test_without_one_it_gets_the_prefix_as_the_decoder_of_one_split():
    new, everyone = join_a_loaded_fleet(None)
    assert sum(each.worker is new and each.prefiller is not None for each in everyone) == 1


def test_a_short_prefix_is_computed():
    core = Core("any", "any")
    for tokens in (ids(500, 1), HOT):
        core.cache(tokens, 0)
    drain(core, core.workers[0])
    assert not isinstance(core.submit(ids(600, 1)).plan, PrefixCopy)
    assert isinstance(core.submit(HOT + ids(9)).plan, PrefixCopy)


def test_a_hit_beyond_the_known_tokens_is_not_copied():
    core = Core("any", "any")
    core.cache(HOT, 0)
    drain(core, core.workers[0])
    request = core.submit(HOT)
    core.scheduler.release(request)
    request.copied = False
    request.prompt.exact = 40
    core.scheduler.submit(request, core.outcomes.append)
    assert not isinstance(request.plan, PrefixCopy)


def test_a_policys_filter_takes_a_draining_source_out():
    class Apart(Goodput):
        def allows(self, request, worker):
            return request.tenant == "own" or worker.name != "w0"

    core = Core("any", "any", policy=Apart())
    drain(core, core.workers[0])
    assert list(core.submit(HOT, tenant="own").sources) == core.workers[::-1]
    assert list(core.submit(HOT, tenant="other").sources) == core.workers[1:]


def test_no_copy_is_promised_from_a_source_with_too_many_pins():
    core = Core("any", "any", "any")
    source = core.workers[0]
    source.cache.capacity_tokens = 3 * len(HOT)
    core.cache(HOT, 0)
    drain(core, source)
    first = core.submit(HOT + ids(9))
    (other,) = [worker for worker in core.workers[1:] if worker is not first.plan.answer.worker]
    assert other.copy_seconds(first, source) == float("inf")


def test_the_test_fleet_shows_a_copy_and_ends_it_at_the_next_wait():
    fleet = Fleet(CopiesToTheLast(), any=2)
    source, target = fleet.workers
    fleet.cache(source, ids(320))
    submitted = fleet.submit(ids(400))
    assert (submitted.copied_from, submitted.copied_to, submitted.worker) == (source, target, None)
    with pytest.raises(ValueError, match="on no worker"):
        fleet.generate(submitted)
    fleet.wait(0.1)
    assert (submitted.worker, submitted.prefiller) == (target, None)


def test_check_policy_runs_a_policy_that_copies():
    copied = []

    class Copies(CopiesToTheLast):
        def on_return(self, request, now):
            copied.append(request)

    check_policy(Copies)
    assert copied
