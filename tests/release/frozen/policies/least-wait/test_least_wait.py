from kvrouter.testing import Fleet, check_policy

from least_wait import LeastWait


def test_it_keeps_the_contract():
    check_policy(LeastWait)


def test_a_prompt_goes_to_the_worker_that_has_it():
    fleet = Fleet(LeastWait(), workers=3)
    fleet.cache(fleet.workers[1], range(4000))
    assert fleet.submit(range(4100)).worker is fleet.workers[1]
