"""Two real consumers, which trade duties and of which one is killed."""

import os
import signal

import openai
import pytest

from tests.real_vllm.test_routing import (
    BLOCK,
    ask,
    check_blocks_are_released,
    conversation,
    since,
    sources,
)
from tests.real_vllm.workers import MODEL, Worker, running
from tests.support.stage import until


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with running(tmp_path_factory.mktemp("vllm"), Worker("kv_consumer"), Worker("kv_consumer")) as pair:
        yield pair


async def test_any_workers_trade_duties_with_no_restart(stage, tmp_path, workers):
    config = tmp_path / "kvrouter.yaml"
    config.write_text("\n".join(["workers:", *(f"- {{url: '{w.url}', role: any}}" for w in workers)]))
    router = await stage.router(config=config, vllm_pd_disaggregation=True, slo_ttft_ms=600_000)
    # The prefill goes where its start is cached, and so the duties follow the traffic.
    for seed, (prefiller, decoder) in enumerate([workers, workers[::-1]], 20):
        messages = conversation(seed, 150)
        view = router.workers[workers.index(prefiller)].cache
        stored = view.counts["stored"]
        alone, _ = await ask(prefiller.url, messages, max_tokens=4)
        await until(lambda: view.counts["stored"] > stored)  # noqa: B023
        before = [await sources(worker) for worker in (prefiller, decoder)]
        text, usage = await ask(router.url, messages, max_tokens=4)
        assert await since(before[0], prefiller) == [usage.prompt_tokens - BLOCK, BLOCK, 0]
        assert await since(before[1], decoder) == [0, 0, usage.prompt_tokens]
        assert text == alone
    await check_blocks_are_released(*workers)
    await check_blocks_are_released(*reversed(workers))  # each was a prefiller
    await router.stop()


async def test_a_stream_survives_kill_9(serve, workers):
    """The last test here: it kills a worker."""
    messages = [{"role": "user", "content": "Tell a story of a café, in French, with emoji."}]
    undisturbed, usage = await ask(workers[1].url, messages, max_tokens=48)
    router, chunks = await serve(workers, "--policy", "round_robin"), []
    options = {"max_tokens": 48, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="-", max_retries=0) as client:
        async for chunk in await client.chat.completions.create(model=MODEL, messages=messages, **options):
            chunks.append(chunk)
            if len(chunks) == 15:
                os.killpg(workers[0].process.pid, signal.SIGKILL)
    assert await router.metric("kvrouter_broken_streams_total", outcome="resumed") == 1
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == undisturbed
    assert len({(chunk.id, chunk.object) for chunk in chunks}) == 1
    counts = [(each.prompt_tokens, each.completion_tokens) for each in (usage, chunks[-1].usage)]
    assert counts == [(usage.prompt_tokens, 48)] * 2
