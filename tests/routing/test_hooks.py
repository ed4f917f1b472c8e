"""What a policy is told, how it gives reasons, and how it extends the default one."""

import re
from pathlib import Path

import pytest

from kvrouter import SLO, Policy, Refuse, Send, Wait, Warm
from kvrouter.plugins import load_policy
from kvrouter.scheduling.reasons import MAX_REASONS
from kvrouter.testing import check_policy
from kvrouter.vllm.kv_events import Medium, Removed, Stored
from kvrouter_loadtest.emulator import emulated_fleet
from kvrouter_policies.goodput import Goodput
from tests.routing.core import Core
from tests.support.stage import CHAT, chat, ids, prompt_of, until

CLASSES = """
slo_classes:
  gold: {ttft_ms: 500, priority: 1}
  basic: {ttft_ms: 3000}
"""
KEYS = """
client_keys:
- {key: secret-a, tenant: a, slo_class: basic}
- {key: secret-b, tenant: b, slo_class: Gold}
"""


async def configured(stage, tmp_path, policy, text):
    """A router in front of a worker of the pool `gold`, and another."""
    gold, other = await stage.workers(2)
    path = tmp_path / "kvrouter.yaml"
    path.write_text(f"{text}\nworkers:\n- {{url: '{gold.url}', labels: {{pool: gold}}}}\n- url: {other.url}")
    return await stage.router(policy=policy, config=path), gold, other


@pytest.fixture
def pools(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
    (tmp_path / "pools.py").write_text(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1])
    return lambda: load_policy(f"{tmp_path}/pools.py:Pools")


async def test_the_tutorials_filter_keeps_a_pool_for_its_class(stage, tmp_path, pools):
    check_policy(pools)
    router, gold, other = await configured(stage, tmp_path, pools(), CLASSES + KEYS)
    # A key cannot claim a class above its own.
    for headers in ({}, {"x-slo-class": "gold"}) * 2:
        await router.post(CHAT, json=chat(), headers={"authorization": "Bearer secret-a", **headers})
    assert (len(gold.requests), len(other.requests)) == (0, 4)
    other.health = 500
    await until(lambda: not router.workers[1].healthy)
    replies = [await router.post(CHAT, json=chat(), headers={"x-api-key": f"secret-{n}"}) for n in "ab"]
    assert [reply.status_code for reply in replies] == [503, 200]


@pytest.mark.parametrize(
    ("key", "named", "seen"), [("a", "gold", "basic"), ("a", "partner", "basic"), ("b", "basic", "basic")]
)
async def test_a_key_can_only_step_down_from_its_class(stage, tmp_path, key, named, seen):
    classes = []

    class Spy(Policy):
        def choose(self, request, workers):
            classes.append(request.slo_class)
            return workers[0]

    router, _, _ = await configured(stage, tmp_path, Spy(), CLASSES + "  partner: {ttft_ms: 4000}" + KEYS)
    await router.post(CHAT, json=chat(), headers={"x-api-key": f"secret-{key}", "x-slo-class": named})
    assert classes == [seen]


async def test_a_policy_sees_tenants_classes_roles_and_labels(stage, tmp_path):
    seen = []

    class Spy(Policy):
        def on_config(self, slos):
            seen.append([(slo.ttft, slo.priority) for slo in slos])

        def choose(self, request, workers):
            described = [(worker.role, dict(worker.labels)) for worker in workers]
            seen.append((request.tenant, request.slo_class, request.generates, described))
            return workers[0]

    router, _, _ = await configured(stage, tmp_path, Spy(), CLASSES + KEYS)
    await router.post("/v1/embeddings", json={"model": "m", "input": "a"}, headers={"x-api-key": "secret-b"})
    workers = [("colocated", {"pool": "gold"}), ("colocated", {})]
    assert seen == [[(None, 0), (0.5, 1), (3, 0)], ("b", "gold", False, workers)]


def test_a_policy_sees_the_hit_in_each_tier():
    core = Core("colocated")
    (worker,) = core.workers
    tokens = prompt_of(ids(64)).tokens
    worker.cache.apply(Stored([1, 2, 3], None, tokens[: len(tokens) * 3 // 4], 16))
    worker.cache.apply(Stored([1, 2, 3], None, b"", 0, Medium.CPU))
    worker.cache.apply(Removed([2, 3]))
    hit = worker.hit(type("Request", (), {"prompt": prompt_of(ids(64))}))
    assert (hit.gpu, hit.cpu, hit.storage) == (16, 32, 0)


class Noting(Policy):
    """It warms a request once. Then it refuses it, holds it or sends it, by its `max_tokens`."""

    def __init__(self):
        self.calls = []

    def on_arrival(self, request, now):
        self.calls.append("arrival")

    def on_return(self, request, now):
        self.calls.append("return")

    def on_end(self, request, now):
        self.calls.append("end")

    def schedule(self, waiting, now):
        for request in waiting:
            if self.calls[-1] == "arrival":
                yield Warm(request, request.workers[0], 64)
            elif request.max_tokens == 1:
                yield Refuse(request, reason="too short")
            elif request.max_tokens == 2:
                yield Wait(request, "on a whim")
            else:
                yield Wait(request, "a moment")
                yield Send(request, request.workers[0], reason="the only one")


@pytest.mark.parametrize(
    ("max_tokens", "reasons"), [(1, ["too short"]), (2, ["on a whim"]), (3, ["a moment", "the only one"])]
)
async def test_each_arrival_has_one_end_and_its_reasons_are_recorded(stage, max_tokens, reasons):
    fleet, policy = await stage.stack.enter_async_context(emulated_fleet(1)), Noting()
    timeout = 3 if max_tokens == 2 else 600  # only that request waits for ever
    router = await stage.router(*fleet.workers, policy=policy, request_timeout_secs=timeout)
    await router.complete(ids(200), model="emulated", max_tokens=max_tokens)
    await until(lambda: "end" in policy.calls)
    assert policy.calls == ["arrival", "return", "end"]
    (record,) = (await router.http.get(router.operator_url + "/admin/requests")).json()
    assert record["reasons"] == reasons
    assert await router.metric("kvrouter_decision_reasons_total", reason=reasons[0]) == 1


def test_reasons_are_bounded():
    class Wordy(Policy):
        def schedule(self, waiting, now):
            return (Wait(waiting[0], f"{number} {'x' * 1000}") for number in range(100))

    core = Core("colocated", policy=Wordy())
    request = core.submit([1])
    assert len(core.scheduler.reasons.requests) == len(request.reasons) == MAX_REASONS + 1
    assert max(map(len, request.reasons)) == 64


@pytest.mark.parametrize("hook", ["allows", "on_arrival", "on_end"])
def test_a_hook_that_fails_strands_no_request(hook):
    broken = type("Broken", (Goodput,), {hook: lambda *args: 1 / 0})
    core = Core("colocated", policy=broken(), fallback=True)
    request = core.submit([1], slo=SLO(ttft=1))
    assert request.plan
    core.scheduler.end(request)
    assert (core.scheduler.policy_failures > 0, core.workers[0].in_flight) == (True, 0)


def test_an_arrival_behind_a_long_queue_weighs_no_more_workers_than_behind_a_short_one(monkeypatch):
    def questions(waiting):
        core = Core("colocated", "colocated")
        for number in range(waiting):
            core.submit(ids(5000, number), slo=SLO(ttft=600))
        asked = []
        for worker in core.workers:
            monkeypatch.setattr(worker, "prefill_seconds", lambda request: asked.append(request) or 0.1)
        core.now += 2
        core.submit(ids(5000), slo=SLO(ttft=600))
        return len(asked)

    assert 0 < questions(1000) <= questions(100)
