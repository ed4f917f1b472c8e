"""Two consumers of its own. It runs before the shared pair starts, whose idle NIXL threads take a core."""

from tests.real_vllm.test_routing import (
    BEFORE_THE_LEASE_ENDS,
    BLOCK,
    ask,
    conversation,
    nothing_pinned,
    since,
    sources,
)
from tests.real_vllm.workers import Worker, running
from tests.support.stage import until


async def test_any_workers_trade_duties_with_no_restart(stage, tmp_path):
    with running(tmp_path, Worker("kv_consumer"), Worker("kv_consumer")) as workers:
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
        await until(lambda: nothing_pinned(workers), BEFORE_THE_LEASE_ENDS)
        await router.stop()
