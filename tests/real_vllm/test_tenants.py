"""Tenants on a real worker, with nothing set but their keys."""

import anthropic
import openai
import pytest

from tests.real_vllm.test_routing import BLOCK, conversation
from tests.real_vllm.workers import MODEL

KEYS = [{"key": name, "tenant": name[0]} for name in ("a", "a2", "b")]


def client(router, key):
    return openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=key, max_retries=0)


async def chat_hit(router, key, messages):
    async with client(router, key) as api:
        reply = await api.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
    return reply.usage.prompt_tokens_details.cached_tokens


async def responses_hit(router, key, messages):
    async with client(router, key) as api:
        reply = await api.responses.create(model=MODEL, input=messages, max_output_tokens=1)
    return reply.usage.input_tokens_details.cached_tokens


async def messages_hit(router, key, messages):
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key=key, max_retries=0) as api:
        reply = await api.messages.create(model=MODEL, messages=messages, max_tokens=1)
    return reply.usage.cache_read_input_tokens


@pytest.mark.parametrize(("hit", "seed"), [(chat_hit, 61), (responses_hit, 62), (messages_hit, 63)])
async def test_a_tenant_hits_only_its_own_prompts(vllm_pair, stage, hit, seed):
    router = await stage.router(vllm_pair[1], client_keys=KEYS)
    messages = conversation(seed, 110)
    assert [await hit(router, key, messages) for key in ("a", "b", "a2")] == [0, 0, BLOCK]


async def test_a_stored_response_is_its_tenants_alone(vllm_pair, stage):
    router = await stage.router(vllm_pair[1], client_keys=KEYS)
    async with client(router, "a") as own, client(router, "b") as other:
        made = await own.responses.create(model=MODEL, input="Hi", max_output_tokens=2)
        with pytest.raises(openai.NotFoundError):
            await other.responses.retrieve(made.id)
        assert (await own.responses.retrieve(made.id)).output_text == made.output_text
