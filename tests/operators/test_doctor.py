"""Each of the doctor's failures comes with what mends it."""

import pytest

from tests.index.test_audit import WRONG_TEMPLATE
from tests.support.command import kvrouter
from tests.support.ports import free_port
from tests.support.scripted import answer, removed, stored


async def doctor(*flags):
    async with kvrouter("doctor", *flags) as process:
        report, errors = await process.communicate()
    assert errors == b""
    return process.returncode, report.decode()


async def test_a_sound_fleet_passes_and_redis_is_left_empty(split, redis):
    status, report = await doctor(*split, "--redis-url", redis.url, "--slo-itl-ms", 60_000)
    assert (status, report.splitlines()[-1]) == (0, "13 passed, 0 failed, 0 with a warning"), report
    assert redis.client.keys() == []
    assert report.count("exact hit: yes, slice: yes, split: yes, resume: yes") == 4


async def test_what_cannot_be_reached_a_wrong_template_and_a_long_step(fleet):
    nobody = f"127.0.0.1:{free_port()}"
    flags = "--redis-url", f"redis://{nobody}", "--chat-template", WRONG_TEMPLATE, "--slo-itl-ms", 50
    status, report = await doctor("--worker-urls", fleet.urls[0], f"http://{nobody}", *flags)
    assert (status, report.count("FAIL")) == (1, 3)
    for remedy in (
        "--redis-url",
        "vLLM's --host",
        "own --chat-template",
        "--max-num-batched-tokens",
        "exact hit: no",
    ):
        assert remedy in report


async def test_without_the_tokenizer_it_finds_the_workers_tokens(fleet):
    status, report = await doctor("--worker-urls", fleet.urls[0], "--tokenizer", "/no/tokenizer")
    assert (status, report.count("exact hit: yes, slice: yes, split: no, resume: yes")) == (0, 4), report


async def test_a_worker_that_serves_no_tools_says_why(stage):
    async def refuses(exchange):
        exchange.reply({"error": {"message": "It needs --enable-auto-tool-choice."}}, 400)

    assert (
        "--enable-auto-tool-choice" in (await doctor("--worker-urls", (await stage.worker(refuses)).url))[1]
    )


async def test_missing_events_and_an_endpoint_that_connects(stage):
    silent, connecting = await stage.worker(), await stage.worker(events={})
    connecting.publisher.config["endpoint"] = connecting.publisher.endpoint
    _, report = await doctor("--worker-urls", silent.url, connecting.url)
    assert "Start vLLM with --kv-events-config" in report and "connects instead of binding" in report


async def test_a_tier_that_reports_nothing_and_one_that_is_too_small(stage):
    async def offloading(reports):
        async def script(exchange):
            prompt = exchange.json.get("prompt")
            if isinstance(prompt, list):
                events = [stored(prompt)]
                if reports and len(prompt) > 1000:
                    events += [stored(prompt, medium="CPU", token_ids=[]), removed(prompt, 60, medium="CPU")]
                await worker.publisher.publish(*events)
            await answer(exchange)

        worker = await stage.worker(script, events={"replay": True})
        worker.series["kv_offload_cpu_cache_usage_perc"] = 0
        return worker.url

    _, report = await doctor("--worker-urls", await offloading(False), await offloading(True))
    assert report.count("reports none of them") == 1, report
    assert report.count("--kv-offloading-size") == 1, report


@pytest.mark.parametrize(
    ("offered", "remedy"),
    [
        ({"remote_host": "localhost"}, "Set VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.2"),
        (None, "--kv-transfer-config"),
        ({"a": 1}, "one version on both"),
    ],
)
async def test_a_transfer_that_fails(stage, offered, remedy):
    def script(version):
        async def answer(exchange):
            reads = b"kv_transfer" in exchange.body and b'"do_remote_decode":true' not in exchange.body
            exchange.reply({"version": version, "kv_transfer_params": offered}, 500 if reads else 200)

        return answer

    prefiller, decoder = (
        await stage.worker(script("0.32.0"), host="127.0.0.2"),
        await stage.worker(script("0.35.0")),
    )
    assert remedy in (await doctor("--prefill", prefiller.url, "--decode", decoder.url))[1]


async def test_a_mooncake_worker_with_no_bootstrap_server_is_told_of_kv_both(stage):
    prefiller = await stage.worker()
    decoder = await stage.worker()
    legs = "--prefill", prefiller.url, free_port(), "--decode", decoder.url
    _, report = await doctor(*legs, "--kv-connector", "mooncake")
    assert "kv_both" in report
    assert "NIXL" not in report
