"""The release's example configs, served, with real workers' addresses in place of theirs."""

import pytest

from kvrouter import SLO, Policy
from tests.release.release import FROZEN, admin_workers
from tests.support.command import settings_from
from tests.support.stage import COMPLETIONS, ids

REAL_KEYS = {
    "change-me-1": "sk-7c1e9b52d0a84f36b1c7",
    "change-me-2": "sk-e40a6d18f3b9427c95d2",
    "the-workers-own-key": "sk-3b8f05c7a2e1469d80f4",
}


class Watcher(Policy):
    """Notes each request's targets."""

    def choose(self, request, workers):
        self.slo = request.slo
        return workers[0]


@pytest.fixture
def example(stage, tmp_path, redis):
    async def start(name, workers, *listed):
        text = (FROZEN / "config" / name).read_text()
        addresses = {f"http://127.0.0.1:{8001 + n}": worker.url for n, worker in enumerate(workers)}
        for old, new in {**REAL_KEYS, **addresses, "redis://127.0.0.1:6379": redis.url}.items():
            text = text.replace(old, new)
        (path := tmp_path / name).write_text(text)
        router = await stage.router(*listed, config=path, policy=(watcher := Watcher()))
        router.watcher = watcher
        return router

    return start


async def slo_of(router, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    reply = await router.post(COMPLETIONS, json={"model": "m", "prompt": ids(1000)}, headers=headers)
    assert reply.status_code == 200
    return router.watcher.slo


async def roles(router, workers):
    listed = await admin_workers(router)
    assert len(listed) == len(workers)
    return [listed[worker.url]["role"] for worker in workers]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("colocated.yaml", ["colocated"] * 2), ("disaggregated.yaml", ["prefill", "decode", "decode"])],
)
async def test_a_fleet_with_targets_and_redis(stage, example, name, expected):
    workers = await stage.workers(len(expected))
    router = await example(name, workers)
    assert await roles(router, workers) == expected
    assert await slo_of(router) == SLO(ttft=2, tpot=0.05)
    await router.reaches(1, "kvrouter_redis_up")


async def test_slo_classes(stage, example):
    workers = await stage.workers(3)
    router = await example("slo-classes.yaml", workers)
    assert await roles(router, workers) == ["any"] * 3
    assert await slo_of(router) == SLO(ttft=3, tpot=0.05)
    assert await slo_of(router, x_slo_class="batch") == SLO(ttft=120, tpot=0.2, priority=-1)
    interactive = await slo_of(router, x_slo_class="interactive")
    assert interactive.ttft == pytest.approx(0.6)
    assert (interactive.tpot, interactive.itl, interactive.priority) == (0.05, 0.1, 1)


async def test_the_slo_classes_of_the_docs(stage, example):
    router = await example("docs-slo-classes.yaml", [], await stage.worker())
    assert await slo_of(router) == SLO()
    assert await slo_of(router, x_slo_class="interactive") == SLO(ttft=1, tpot=0.04, priority=1)
    assert await slo_of(router, x_slo_class="batch") == SLO(ttft=120, tpot=0.2, priority=-1)


async def test_tenants(stage, example):
    shop, research, workers_key = REAL_KEYS.values()
    workers = await stage.workers(2, key=workers_key)
    router = await example("tenants.yaml", workers)
    assert (await router.complete(ids(10))).status_code == 401
    assert await slo_of(router, authorization=f"Bearer {shop}") == SLO(ttft=1, tpot=0.04)
    assert await slo_of(router, x_api_key=research) == SLO(ttft=120, tpot=0.2, priority=-1)
    assert len({seen.json["cache_salt"] for worker in workers for seen in worker.requests}) == 2


def test_many_models():
    """It is only read, since serving it would fetch a tokenizer and take fixed ports."""
    settings = settings_from(["--config", FROZEN / "config/many-models.yaml"])
    first, second = settings.workers
    assert (first.url, first.role, first.kv_events) == ("http://127.0.0.1:8001", "colocated", None)
    assert (second.url, second.role) == ("http://127.0.0.1:8002", "colocated")
    assert second.kv_events.endpoint == "tcp://127.0.0.1:5557"
    assert second.kv_events.replay_endpoint == "tcp://127.0.0.1:5558"
    assert {
        name: (model.tokenizer, model.chat_template_kwargs) for name, model in settings.models.items()
    } == {
        "qwen": ("Qwen/Qwen3-8B", {"enable_thinking": False}),
        "llama": ("/models/llama-3.1-8b", {}),
    }
