"""A change of the fleet costs what it touches, and the router's own stall counts against no worker."""

import asyncio
import gc
import random
import sys
import time

import msgspec
import pytest
from msgspec import structs

from kvrouter.fleet import pages
from kvrouter.fleet.entry import Entry
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.http import upstream
from kvrouter.turns import Turns, fair_timeout
from kvrouter.vllm.models import ModelList, base_card
from tests.support.stage import until


def new_worker(number):
    return Worker(Entry(f"http://worker-{number}"), time.monotonic)


def listing(adapters, base="m"):
    return [{"id": base, "root": "/m"}, *({"id": f"lora-{n}", "parent": base} for n in adapters)]


def from_scratch(workers):
    models = {}
    for worker in workers:
        for entry in worker.models:
            base = base_card(worker.models)
            adapter = entry["id"] if "parent" in entry or entry["root"] != base["root"] else ""
            *_, up = models.setdefault(entry["id"], (entry["id"], entry, base["id"], adapter, []))
            if worker.healthy and not worker.entry.draining:
                up.append(worker)
    return list(models.values())


@pytest.mark.parametrize("seed", range(5))
def test_the_registry_is_as_if_built_from_scratch_whatever_the_order_of_changes(seed):
    rng, registry = random.Random(seed), Registry()
    for step in range(300):
        if len(registry.workers) < 4:
            registry.add(new_worker(step))
        worker, change = rng.choice(registry.workers), rng.randrange(8)
        if change == 0:
            registry.remove(worker)
        elif change == 1:
            registry.describe(worker, structs.replace(worker.entry, draining=not worker.entry.draining))
        elif change < 5:
            registry.set_healthy(worker, rng.random() < 0.7)
        else:
            base, alias = rng.sample("mno", 2)
            entries = listing(rng.sample(range(5), 2), base)
            registry.set_models(worker, [*entries, {"id": alias, "root": rng.choice(["/m", "/other"])}])
        expected = from_scratch(registry.workers)
        assert [(m.name, m.entry, m.base, m.adapter, m.workers) for m in registry.models.values()] == expected
        bases = {base for _, _, base, _, _ in expected}
        assert registry.any_model.base == (min(bases) if len(bases) == 1 else "")
        assert registry.any_model.workers == [
            w for w in registry.workers if w.healthy and not w.entry.draining
        ]
        for base in "mno":
            plain = {name for name, _, own, adapter, _ in expected if own == base and not adapter}
            assert set(registry.names_of(base)) == plain


def calls_made(work):
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(None)
    return len(calls)


CHANGES = {
    "an adapter": lambda registry, worker: registry.set_models(worker, listing(range(201))),
    "down": lambda registry, worker: registry.set_healthy(worker, False),
    "drained": lambda registry, worker: registry.describe(worker, Entry(worker.name, draining=True)),
    "removed": lambda registry, worker: registry.remove(worker),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_one_worker_does_not_go_through_the_others_adapters(change):
    def cost(size):
        registry = Registry([new_worker(number) for number in range(size)])
        for worker in registry.workers:
            registry.set_models(worker, listing(range(200)))
            registry.set_healthy(worker, True)
        return calls_made(lambda: CHANGES[change](registry, registry.workers[0]))

    assert cost(50) < 1.2 * cost(5)


def vllm_page(adapters, now):
    extra = {"created": now, "permission": [{"id": f"modelperm-{now}"}]}
    return msgspec.json.encode({"object": "list", "data": [entry | extra for entry in listing(adapters)]})


def test_a_list_that_differs_only_in_its_times_is_not_read_again_and_entries_are_shared():
    registry = Registry([new_worker(0)])
    first, second = ModelList(registry.models.card_of), ModelList(registry.models.card_of)
    first.read(vllm_page(range(500), now=1))
    registry.set_models(registry.workers[0], entries := first.cards)
    assert msgspec.json.encode({"object": "list", "data": entries}) == vllm_page(range(500), now=1)
    page = vllm_page(range(500), now=2)
    assert calls_made(lambda: first.read(page)) < 20 and first.cards is entries
    second.read(vllm_page(range(501), now=3))
    assert [id(entry) for entry in second.cards[:-1]] == [id(entry) for entry in entries]
    assert not any(map(gc.is_tracked, entries[0].values()))


async def test_heavy_work_of_many_tasks_is_spread_over_turns():
    turns, turn, worked_in = Turns(), 0, []

    async def work():
        await turns.wait()
        worked_in.append(turn)

    tasks = asyncio.gather(*(work() for _ in range(20)))
    while not tasks.done():
        turn += 1
        await asyncio.sleep(0)
    assert len(set(worked_in)) == 20


async def test_a_fair_timeout_ends_a_wait_but_not_while_it_is_excused():
    excuses = iter([True] * 100)
    with pytest.raises(TimeoutError):
        async with fair_timeout(0.02, excused=lambda: next(excuses, False)):
            await asyncio.Event().wait()
    assert not list(excuses)


async def test_no_worker_is_called_down_for_the_routers_own_stalls(stage, monkeypatch, caplog):
    monkeypatch.setattr(pages, "TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(upstream, "CONNECT_SECONDS", 0.5)
    router = await stage.router(*await stage.workers(3), wait=False)
    for _ in range(5):
        await asyncio.sleep(0)
        time.sleep(0.55)
    await until(router.ready)
    assert "is down" not in caplog.text
