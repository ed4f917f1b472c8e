"""The driver runs every plan with no socket: here the test sends the legs, as a gateway would."""

import pytest

from kvrouter import SLO, Policy, Send, Warm
from kvrouter.dispatch.driver import Driver, GiveUp, Resume
from kvrouter.dispatch.failures import ErrorReply, WorkerFailed
from kvrouter.dispatch.retries import MAX_BUDGET, Retries
from kvrouter.http.errors import ConnectError, UpstreamError
from kvrouter.scheduling.plans import Slice, Split, Whole
from kvrouter.scheduling.request import QueuedRequest
from tests.routing.core import Core
from tests.support.stage import ids, prompt_of


class Run:
    def __init__(self, core, retries=None):
        self.steps = []
        self.retries = retries or Retries(core.registry, core.clock)
        self.driver = Driver(request(), core.scheduler, self.retries, self.steps.append)
        self.driver.start()

    def fail(self, cause, **options):
        self.driver.failed(WorkerFailed(self.steps[-1].answer.worker, cause), **options)

    @property
    def kinds(self):
        return [type(step) for step in self.steps]


def request():
    return QueuedRequest("m", prompt_of(ids(100)), 0.0, SLO(), streamed=True, plain=True)


class SliceThenSplit(Policy):
    def schedule(self, waiting, now):
        for each in waiting:
            (prefiller,), (decoder,) = each.prefillers, each.decoders
            sliced = prefiller.cached_tokens(each)
            yield Send(each, decoder, prefiller) if sliced else Warm(each, prefiller, 32)


def load(core):
    return [worker.in_flight for worker in core.workers]


def test_a_slice_and_a_split_take_and_release_their_load():
    core = Core("prefill", "decode", policy=SliceThenSplit())
    run = Run(core)
    assert (run.kinds, load(core)) == ([Slice], [1, 0])
    run.driver.prefilled()
    assert (run.kinds, load(core)) == ([Slice, Split], [1, 1])
    run.driver.prefilled()
    run.driver.streamed(2)
    assert (load(core), run.driver.output_tokens) == ([0, 1], 2)
    run.driver.counted(7, all_streamed=False)
    run.driver.finished(served=True)
    assert (run.kinds, load(core), run.driver.output_tokens) == ([Slice, Split], [0, 0], 7)


@pytest.mark.parametrize("prefills", [0, 1, 2])
def test_closing_releases_all_at_any_step(prefills):
    core = Core("prefill", "decode", policy=SliceThenSplit())
    run = Run(core)
    for _ in range(prefills):
        run.driver.prefilled()
    run.driver.close()
    assert (load(core), core.workers[0].pinned_tokens) == ([0, 0], 0)


def test_three_workers_are_tried_beside_those_that_were_never_reached():
    core = Core(*["colocated"] * 6)
    run = Run(core)
    for cause in (ConnectError(), UpstreamError(), ConnectError(), UpstreamError(), UpstreamError()):
        run.fail(cause)
    assert run.kinds == [Whole] * 5 + [GiveUp]
    assert (len({step.answer.worker for step in run.steps[:-1]}), sum(load(core))) == (5, 0)


def test_once_the_answer_has_begun_only_its_rest_can_follow():
    core = Core("colocated", "colocated")
    run = Run(core)
    run.fail(UpstreamError(), answer_begun=True)
    assert (run.kinds, load(core)) == ([Whole, Resume], [0, 0])
    run.driver.resume(request())
    assert run.steps[2].answer.worker is not run.steps[0].answer.worker


def test_busy_replies_are_retried_within_the_budget_and_lost_work_beyond_it():
    core = Core("colocated", "colocated")
    retries = Retries(core.registry, core.clock)

    def retried(cause):
        run = Run(core, retries)
        run.fail(cause)
        run.driver.close()
        return run.kinds[-1] is Whole

    allowed = sum(retried(ErrorReply(503, [], b"")) for _ in range(100))
    assert MAX_BUDGET <= allowed <= MAX_BUDGET + 10 and retries.budget.denied == 100 - allowed
    assert retried(UpstreamError())
