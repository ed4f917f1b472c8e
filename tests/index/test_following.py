"""A running router follows real ZMQ sockets."""

import pytest

from tests.support.scripted import CLEARED, Publisher, removed, stored
from tests.support.stage import ids, until

X, Y, Z = (ids(2001, seed) for seed in (1, 2, 3))


async def caught_up(router, *workers):
    await until(lambda: [w.cache.state.seq for w in router.workers] == [w.publisher.seq - 1 for w in workers])


@pytest.mark.parametrize("replay_topic", [False, True])
async def test_a_gap_is_replayed(stage, replay_topic):
    worker = await stage.worker(events={"replay": True, "replay_topic": replay_topic})
    router = await stage.router(worker)
    await worker.publisher.publish(stored(X))
    await worker.publisher.publish(removed(X, 10), stored(Y), lose=True)
    await worker.publisher.publish(stored(Z))
    await caught_up(router, worker)
    assert [router.credit(tokens) for tokens in (X, Y, Z)] == [[160], [2000], [2000]]
    assert await router.metric("kvrouter_kv_events_total", outcome="gap") == 0


async def test_a_new_router_replays_what_it_missed_even_if_frames_are_dropped(stage):
    worker = await stage.worker(events={"replay": True})
    for tokens in (X, Y, Z):
        await worker.publisher.publish(stored(tokens))
    worker.publisher.drop_once = {1}
    router = await stage.router(worker)
    assert [router.credit(tokens) for tokens in (X, Y, Z)] == [[2000]] * 3
    assert worker.publisher.replays == [0, 1]


async def test_a_gap_that_cannot_be_replayed_is_counted(stage):
    worker = await stage.worker(events={})
    router = await stage.router(worker)
    await worker.publisher.publish(stored(X))
    await worker.publisher.publish(stored(Y), seq=5)
    await caught_up(router, worker)
    assert (router.credit(X), router.credit(Y)) == ([2000], [2000])
    assert await router.metric("kvrouter_kv_events_total", outcome="gap") == 1


async def test_duplicates_and_garbage_change_nothing(stage):
    worker = await stage.worker(events={})
    router, publisher = await stage.router(worker), worker.publisher
    for event in (stored(Y), stored(X), removed(X, 10)):
        await publisher.publish(event)
    await publisher.send(*publisher.buffer[1])
    await publisher.send(3, b"\xc1 not msgpack")
    await publisher.publish(stored(Z), seq=4)
    await caught_up(router, worker)
    assert [router.credit(tokens) for tokens in (X, Y, Z)] == [[160], [2000], [2000]]


@pytest.mark.parametrize("first_heard", [0, 3])
async def test_a_restarted_worker_keeps_no_credit(stage, first_heard):
    worker = await stage.worker(events={})
    router = await stage.router(worker)
    await worker.publisher.publish(stored(X), seq=70)
    await until(lambda: router.credit(X) == [2000])
    await worker.publisher.publish(stored(Y), seq=first_heard)
    await until(lambda: router.credit(Y) == [2000])
    assert router.credit(X) == [0]


async def test_an_idle_workers_restart_shows_in_its_start_time(stage):
    worker = await stage.worker(events={})
    router = await stage.router(worker)
    await worker.publisher.publish(stored(X))
    await until(lambda: router.credit(X) == [2000])
    worker.started = 2.0**33  # later than any event of the old process
    await until(lambda: router.credit(X) == [0])


async def test_a_cleared_cache_loses_the_request(stage):
    first, second = await stage.workers(2, events={})
    router = await stage.router(first, second)
    await first.publisher.publish(stored(X))
    await second.publisher.publish(stored(X[:1000]))
    await first.publisher.publish(CLEARED)
    await caught_up(router, first, second)
    await router.complete(X)
    assert (len(first.requests), len(second.requests)) == (0, 1)


async def test_gpu_beats_cpu_beats_nothing(stage):
    cold, offloaded, warm = workers = await stage.workers(3, events={})
    router = await stage.router(*workers)
    for tokens in (X, Y):
        await offloaded.publisher.publish(stored(tokens), stored(tokens, medium="CPU"), removed(tokens))
    await warm.publisher.publish(stored(X))
    await caught_up(router, *workers)
    await router.complete(X)
    await router.complete(Y)
    assert [[seen.json["prompt"] for seen in worker.requests] for worker in workers] == [[], [Y], [X]]
    assert await router.metric("kvrouter_index_blocks", worker=offloaded.url, tier="cpu") == 250
    assert await router.metric("kvrouter_index_blocks", worker=cold.url) == 0


async def test_the_config_can_name_an_event_source(stage, tmp_path):
    worker, publisher = await stage.worker(), Publisher()
    stage.stack.callback(publisher.close)
    config = tmp_path / "kvrouter.yaml"
    config.write_text(f"workers:\n- url: {worker.url}\n  kv_events: {{endpoint: '{publisher.endpoint}'}}")
    router = await stage.router(config=config)
    await publisher.subscribed()
    await publisher.publish(stored(X))
    await until(lambda: router.credit(X) == [2000])
    assert (await router.status())["workers"][0]["index"] == "events"


async def test_each_step_down_is_logged_once_and_shown(stage, caplog):
    router = await stage.router(await stage.worker(), redis_url="unix:///no/such/socket")
    for _ in range(3):
        await router.complete("some text")
    status = await router.status()
    assert status["workers"][0]["index"].startswith("modelled: no KV event source")
    assert status["tokenizers"]["m"].startswith("text: no tokenizer")
    assert status["redis"].startswith("unavailable")
    assert [caplog.text.count(words) for words in ("modelling its", "No tokenizer", "Redis is un")] == [
        1,
        1,
        1,
    ]


async def test_a_worker_that_cannot_name_its_source_is_asked_again(stage):
    worker = await stage.worker(events={})
    worker.sources_status = 503
    router = await stage.router(worker, wait=False)
    await until(router.ready)
    worker.sources_status = 200
    await worker.publisher.subscribed()
    await worker.publisher.publish(stored(X))
    await until(lambda: router.credit(X) == [2000])
