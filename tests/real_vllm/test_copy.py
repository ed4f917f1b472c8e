"""The default policy copies a draining worker's conversation. The workers' own counters are the proof."""

import time

from tests.real_vllm.test_routing import (
    BLOCK,
    ask,
    check_blocks_are_released,
    conversation,
    since,
    sources,
)
from tests.support.stage import until

PREFIX = 12 * BLOCK


async def test_a_draining_workers_conversation_is_copied(stage, vllm_pair):
    old, new = vllm_pair
    # The producer must never receive, so at no time do both take requests.
    router = await stage.router(old)

    async def set_worker(worker, *, draining):
        entry = {"url": worker.url, "role": "any", "draining": draining}
        (await router.post(f"{router.operator_url}/admin/workers", json=entry)).raise_for_status()

    async def first_token_seconds(messages):
        start = time.monotonic()
        await ask(router.url, messages, max_tokens=1)
        return time.monotonic() - start

    for seed in range(70, 74):  # it learns the times of these workers' prefills and steps
        await ask(router.url, conversation(seed, 80), max_tokens=6)
    messages = conversation(74, 1510)
    computed = await first_token_seconds(messages)
    await set_worker(old, draining=True)
    await set_worker(new, draining=False)
    await until(lambda: any(worker.takes_requests for worker in router.workers))

    messages += [{"role": "assistant", "content": "Once."}, {"role": "user", "content": "Go on."}]
    before = [await sources(worker) for worker in vllm_pair]
    copied = await first_token_seconds(messages)
    print(f"To the first token: {computed:.2f} s when computed, {copied:.2f} s with a copy")
    at_old = await since(before[0], old)
    at_new = await since(before[1], new)
    text, usage = await ask(router.url, messages, max_tokens=8)
    assert at_old == [1, PREFIX, 0]
    assert at_new == [usage.prompt_tokens - PREFIX, PREFIX, PREFIX + 1]
    assert text == (await ask(old.url, messages, max_tokens=8))[0]
    assert await router.metric("kvrouter_worker_prefix_copies_total", worker=new.url) == 1
    await check_blocks_are_released(old, new)
