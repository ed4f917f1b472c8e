"""Mooncake's prefiller sends no KV if its one token ends the answer, and its decoder would wait for it."""

import asyncio

import pytest

from tests.fleets.test_connectors import params
from tests.support.replies import APIS
from tests.support.stage import until

END_OF_TEXT = 2
STOP_TOKEN = 7
STOP_WORD_TOKEN = 8
PLAIN_TOKEN = 9
STOP_WORD = "Well"
OPENAI_APIS = ["Chat", "Completions", "Responses"]
OPENAI_STOPS = {"stop": [STOP_WORD], "stop_token_ids": [STOP_TOKEN]}
MESSAGES_STOPS = {"stop_sequences": [STOP_WORD]}


class MooncakePair:
    """Both workers' scripts, by the rules of vLLM 0.32's scheduler and Mooncake connector."""

    def __init__(self, api_name, first_token, server_stop_tokens=()):
        self.api = APIS[api_name]
        self.first_token = first_token
        self.server_stop_tokens = server_stop_tokens
        self.kept = set()  # the transfers whose blocks the prefiller holds
        self.transfers = 0
        self.before_prefill = lambda: True

    async def start(self, stage):
        async def bootstrap(exchange):
            exchange.reply({"0": {"engine_id": "e0"}})

        self.prefiller = await stage.worker(self.prefill)
        self.decoder = await stage.worker(self.decode)
        directory = await stage.worker(bootstrap)
        workers = [
            {"url": self.prefiller.url, "role": "prefill", "bootstrap_port": directory.port},
            {"url": self.decoder.url, "role": "decode"},
        ]
        self.router = await stage.router(
            workers=workers, kv_connector="mooncake", vllm_pd_disaggregation=True
        )

    def engine_stops(self, body):
        stop_tokens = list(self.server_stop_tokens)
        if self.api is APIS["Messages"]:
            body = {}  # it drops the fields that it does not know
        if not body.get("ignore_eos"):
            stop_tokens.append(END_OF_TEXT)
        return self.first_token in stop_tokens + body.get("stop_token_ids", [])

    async def prefill(self, exchange):
        await until(self.before_prefill)
        body = exchange.json
        stopped = self.engine_stops(body)
        if not stopped:
            self.kept.add(params(exchange)["transfer_id"])
        # The server matches stop strings once the engine has finished.
        if self.first_token == STOP_WORD_TOKEN and (body.get("stop") or body.get("stop_sequences")):
            stopped = True
        exchange.reply(self.prefill_reply(stopped))

    def prefill_reply(self, stopped):
        if self.api is APIS["Messages"]:
            return {"type": "message", "stop_reason": "end_turn" if stopped else "max_tokens"}
        if self.api is APIS["Responses"]:
            return {"status": "completed" if stopped else "incomplete"}
        return {"choices": [{"finish_reason": "stop" if stopped else "length"}]}

    async def decode(self, exchange):
        if given := params(exchange):
            closed = asyncio.create_task(exchange.stall())
            await until(lambda: given["transfer_id"] in self.kept or exchange.aborted, 60)
            closed.cancel()
            await asyncio.wait([closed])
            if exchange.aborted:
                return
            self.kept.remove(given["transfer_id"])
            self.transfers += 1
        if exchange.json.get("stream"):
            exchange.stream(*self.api.stream(exchange.json, ["the answer"], 1))
        else:
            exchange.reply(self.api.whole(exchange.json, "the answer", 1))

    async def check_answer(self, **fields):
        """It comes at the first attempt, and the decoder has the client's own ways to stop."""
        reply = await self.router.post(self.api.path, json=self.api.request(**fields))
        assert reply.status_code == 200
        assert "the answer" in reply.text
        answered = self.decoder.requests[-1].json
        assert fields.items() <= answered.items()
        assert "ignore_eos" not in answered
        assert not self.kept
        assert await self.router.metric("kvrouter_retries_total") == 0
        assert await self.router.metric("kvrouter_worker_barred_prefillers") == 0
        await until(self.router.idle)


@pytest.mark.parametrize("first_token", [END_OF_TEXT, STOP_TOKEN, STOP_WORD_TOKEN])
@pytest.mark.parametrize("api", OPENAI_APIS)
async def test_a_prefill_leg_is_made_to_end_by_its_length_cap(stage, api, first_token):
    pair = MooncakePair(api, first_token)
    pair.before_prefill = lambda: pair.decoder.requests  # the legs still run side by side
    await pair.start(stage)
    await pair.check_answer(stream=True, **OPENAI_STOPS)
    assert pair.transfers == 1
    assert len(pair.decoder.requests) == 1


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", OPENAI_APIS)
async def test_if_it_stops_all_the_same_the_decoder_answers_alone(stage, api, stream):
    pair = MooncakePair(api, STOP_TOKEN, server_stop_tokens=[STOP_TOKEN])
    pair.before_prefill = lambda: pair.decoder.requests
    await pair.start(stage)
    await pair.check_answer(stream=stream)
    await until(lambda: pair.decoder.requests[0].aborted)
    assert params(pair.decoder.requests[1]) is None


@pytest.mark.parametrize("stream", [True, False])
async def test_a_message_that_ends_at_once_never_makes_the_decoder_wait(stage, stream):
    pair = MooncakePair("Messages", END_OF_TEXT)
    await pair.start(stage)
    await pair.check_answer(stream=stream)
    assert [params(seen) for seen in pair.decoder.requests] == [None]


@pytest.mark.parametrize("first_token", [PLAIN_TOKEN, STOP_WORD_TOKEN])
async def test_any_other_message_gets_its_kv(stage, first_token):
    pair = MooncakePair("Messages", first_token)
    await pair.start(stage)
    await pair.check_answer(stream=True, **MESSAGES_STOPS)
    assert pair.transfers == 1


async def test_a_messages_blocks_are_freed_if_its_decoder_was_never_told_of_them(stage):
    pair = MooncakePair("Messages", PLAIN_TOKEN)
    await pair.start(stage)
    decoder = pair.router.workers[1]

    def mark_decoder_down():
        pair.router.inner.registry.set_healthy(decoder, False)
        return True

    async def prefill(exchange):
        if not params(exchange):
            await pair.decode(exchange)  # with no decoder up, the prefiller answers
            return
        pair.before_prefill = mark_decoder_down
        await pair.prefill(exchange)

    pair.prefiller.script = prefill
    reply = await pair.router.post(pair.api.path, json=pair.api.request())
    assert reply.status_code == 200
    await until(lambda: pair.transfers == 1)
    assert [seen.json["max_tokens"] for seen in pair.decoder.requests] == [1]
