"""The engine model's prefix cache against vLLM's, request by request."""

import random

from benchmarks.checks.live_worker import Call, on_model, on_worker
from kvrouter_loadtest.engine import EngineConfig
from kvrouter_loadtest.engine.calibration.worker import LiveWorker
from kvrouter_loadtest.workloads.workload import WORD_IDS
from tests.real_vllm.workers import MODEL


async def test_cached_tokens_equal_vllms(vllm_pair):
    worker = await LiveWorker.examine(vllm_pair[1].url)
    assert worker.root == MODEL
    block, draw = worker.block_size, random.Random("blocks that no other test leaves")

    def words(count):
        return draw.choices(WORD_IDS, k=count)

    first, second = words(3 * block), words(2 * block + 10)
    prompts = [
        first,
        first + words(20),  # while those blocks are being computed
        first,  # the last token is recomputed, and its block with it
        first[: 2 * block - 1] + words(20),
        first[: 2 * block] + words(1),
        second,
        second[:block] + first[block:],  # known blocks after another parent
    ]
    calls = [Call(number / 2, prompt, 4) for number, prompt in enumerate(prompts)]
    config = EngineConfig(block_size=block, cache_tokens=worker.cache_tokens, max_num_batched_tokens=2048)
    live = [outcome.cached_tokens for outcome in await on_worker(worker, calls)]
    assert live == [outcome.cached_tokens for outcome in on_model(config, calls)]
    assert set(live) == {0, block, 2 * block, 3 * block}
