"""What a worker says has limits. Past one, /status names it, and a running and a new router agree."""

import asyncio
import random

import pytest

from kvrouter.fleet import scraper
from kvrouter.vllm.metrics import MetricsPage
from tests.support.stage import CHAT, chat, ids, until

RUNNING = b'vllm:num_requests_running{engine="%d"} %d\n'
LORA = b'vllm:lora_requests_info{max_lora="2",running_lora_adapters="a%d",waiting_lora_adapters=""} %d\n'


def says(content, *more):
    return lambda exchange: exchange.reply(content, *more)


async def problem(router):
    return (await router.status())["workers"][0]["problem"] or ""


async def shows(router, words):
    async def shown():
        return words in await problem(router)

    await until(shown)


def test_a_page_reads_the_same_however_it_is_cut():
    text = RUNNING % (0, 3) + b"".join(LORA % (n, n % 700) for n in range(1000)) + RUNNING % (1, 4)
    rng, page, at = random.Random(0), MetricsPage(), 0
    while at < len(text):
        page.feed(text[at : (at := at + rng.randint(1, 300))])
    assert [(each.running, each.adapters) for each in page.reports().values()] == [
        (3, ["a699"]),
        (4, ["a699"]),
    ]


UNUSABLE = {
    "a line is over 1 MiB": says(b"x" * (2 << 20)),
    "over 256 ranks": says(b"".join(RUNNING % (rank, 0) for rank in range(257))),
    "over 8,192 series": says(RUNNING % (0, 0) * 9000),
    "number of requests is over": says(RUNNING % (0, 10**12)),
    "block size is over": says(b'vllm:cache_config_info{block_size="99999999999"} 1\n'),
    "over 256 headers": says(b"", 200, [("x", "y")] * 300),
    "headers are over 256 KiB": says(b"", 200, [("x", "y" * (1 << 20))]),
    "/metrics answered 500": says(b"", 500),
}


@pytest.mark.parametrize("cause", UNUSABLE)
async def test_a_worker_serves_without_its_metrics_and_the_cause_is_shown(stage, cause):
    worker = await stage.worker()
    running = await stage.router(worker)
    worker.pages["/metrics"] = UNUSABLE[cause]
    fresh = await stage.router(worker)
    for router in (running, fresh):
        await shows(router, cause)
        assert (await router.post(CHAT, json=chat())).status_code == 200


async def test_the_beginning_of_an_oversized_page_is_used_until_it_shrinks(stage, monkeypatch):
    monkeypatch.setattr(scraper, "MAX_PAGE_BYTES", 1 << 20)
    worker = await stage.worker()
    running = await stage.router(worker)
    worker.pages["/metrics"] = says(RUNNING % (0, 7) + b"# more\n" * 300_000)
    for router in (running, await stage.router(worker)):
        await shows(router, "only the beginning of /metrics is read: it is over 1 MiB")
        assert (router.workers[0].healthy, router.workers[0].report.running) == (True, 7)
    worker.pages.clear()
    await until(lambda: running.workers[0].report.running == 0)
    assert await problem(running) == ""


async def test_a_large_page_is_read_less_often_and_health_as_often(stage, monkeypatch):
    monkeypatch.setattr(scraper, "LARGE_BYTES_PER_SECOND", 1000)
    worker = await stage.worker()
    worker.pages["/metrics"] = says(b"vllm:prompt_tokens_total 5\n" + b"# more\n" * 100_000)
    router = await stage.router(worker)
    worker.health = 503
    await until(lambda: not router.workers[0].healthy)
    assert [seen.target for seen in worker.probes].count("/metrics") == 1
    # The watchdog must not take a counter that is not read for one that stands still.
    assert router.workers[0].report.processed is None


REFUSED_LISTS = {
    "it lists over 10,000 models": lambda: {"data": [{"id": str(n)} for n in range(10_001)]},
    "it is over 8 MiB": lambda: b" " * (9 << 20),
    "it is not a list of models": lambda: b"<html>",
}


@pytest.mark.parametrize("cause", REFUSED_LISTS)
async def test_a_list_of_models_is_refused_with_its_cause_and_the_last_one_stays(stage, cause):
    worker = await stage.worker()
    running = await stage.router(worker)
    worker.pages["/v1/models"] = says(REFUSED_LISTS[cause]())
    for router in (await stage.router(worker, wait=False), running):
        await shows(router, cause)
    assert (await running.post(CHAT, json=chat())).status_code == 200


@pytest.mark.parametrize("page", [b" " * (2 << 20), b"[" * 100_000], ids=["large", "deep"])
async def test_event_sources_that_cannot_be_read_take_no_worker_out(stage, page):
    worker = await stage.worker()
    worker.pages["/kv_event_sources"] = says(page)
    router = await stage.router(worker)
    assert "/kv_event_sources is refused" in await problem(router)
    assert (await router.complete(ids(20))).status_code == 200


async def test_no_address_that_a_worker_names_is_sent_the_workers_key(stage):
    heard = []

    async def listen(reader, writer):
        # As far as ZeroMQ's greeting, so that it goes on to say who it is.
        writer.write(b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0"))
        heard.append(data := bytearray())
        while more := await reader.read(1000):
            data += more
        writer.close()

    server = await asyncio.start_server(listen, "127.0.0.1", 0)
    stage.stack.callback(server.close)
    address = f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    worker = await stage.worker(key="the-workers-secret")
    source = {"endpoint": f"tcp://{address}", "replay_endpoint": f"tcp://{address}"}
    worker.pages["/kv_event_sources"] = says({"0": source})
    worker.pages["/metrics"] = says(b"", 307, [("location", f"http://{address}/metrics")])
    router = await stage.router(worker, api_key="the-workers-secret", wait=False)
    await until(lambda: sum(b"Socket-Type" in data for data in heard) == 2)
    assert "/metrics answered 307" in await problem(router)
    assert len(heard) == 2 and not any(b"secret" in data for data in heard)
