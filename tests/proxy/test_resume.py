"""What a continuation asks for, what the client reads of it, and when there can be none."""

import asyncio
import json

import pytest

from kvrouter.dispatch import transcript
from kvrouter.dispatch.transcript import Transcript
from tests.prompt.models import END, START, encoder_for, write_model
from tests.support.scripted import DONE, event
from tests.support.stage import CHAT, COMPLETIONS, chat, until

HEAD = {"id": "first", "object": "chat.completion.chunk", "created": 1, "model": "m"}
PROMPT = [START, *b"user:hi", END, START, *b"assistant:"]
USAGE = {"stream_options": {"include_usage": True}}


def delta(finish_reason=None, **fields):
    return event({**HEAD, "choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


BEGUN = delta(role="assistant", content="") + delta(content="a") + delta(content="") + delta(content="é")


class Scene:
    """Each of `cuts` is what one worker sends before it fails. The next one finishes."""

    def __init__(self, *cuts, tokens=PROMPT, ending="drop", limit=None):
        """`limit` is the most tokens that the workers state for the answer, if they state it."""
        self.cuts, self.tokens, self.ending, self.continuations = list(cuts), tokens, ending, []
        self.limit = limit

    async def __call__(self, exchange):
        if exchange.target == "/tokenize":
            return exchange.reply({"tokens": self.tokens, "max_model_len": 100})
        if not exchange.json["stream"]:
            stated = f"min_tokens must be less than or equal to max_tokens={self.limit}, got 999."
            return exchange.reply({"error": {"message": stated}}, 400)
        if exchange.target == COMPLETIONS:
            self.continuations.append(exchange.json)
        if not self.cuts:
            details = {"cached_tokens": len(exchange.json["prompt"])}
            usage = {
                "prompt_tokens": 0,
                "completion_tokens": 1,
                "total_tokens": 0,
                "prompt_tokens_details": details,
            }
            return exchange.stream(
                text("z", "stop"), event({"id": "later", "choices": [], "usage": usage}), DONE
            )
        exchange.start_stream()
        exchange.write(self.cuts.pop(0))
        await asyncio.sleep(0.02)
        return await exchange.stall() if self.ending == "stall" else exchange.drop()

    async def play(self, stage, tmp_path, body, path=CHAT, **flags):
        self.workers = await stage.workers(3, self, root=write_model(tmp_path))
        self.router = await stage.router(*self.workers, **flags)
        data = (await self.router.post(path, json={**body, "stream": True})).content
        await until(self.router.idle)
        return data


def text(piece, finish_reason=None):
    return event({"id": "later", "choices": [{"index": 0, "text": piece, "finish_reason": finish_reason}]})


def parsed(data):
    return [json.loads(part[6:]) for part in data.split(b"\n\n") if part.startswith(b"data: {")]


@pytest.mark.parametrize(
    ("tail", "ending"),
    [
        (b"", "drop"),
        (b'data: {"id":"first","choi', "drop"),
        (event({"error": {"code": 500}}) + DONE, "stall"),
        (delta("abort", content="") + DONE, "stall"),
        (b"", "stall"),
    ],
    ids=["cut", "cut in an event", "error event", "aborted", "silent"],
)
async def test_a_chat_goes_on_from_its_token_ids(stage, tmp_path, tail, ending):
    scene = Scene(BEGUN + tail, ending=ending)
    body = chat(
        max_completion_tokens=20,
        min_tokens=5,
        temperature=0.5,
        cache_salt="s",
        n=1,
        tools=[],
        repetition_penalty=1,
        **USAGE,
    )
    silent = (tail, ending) == (b"", "stall")
    data = await scene.play(stage, tmp_path, body, idle_timeout_secs=2 if silent else 600)
    carried = {
        "model": "m",
        "stream": True,
        "temperature": 0.5,
        "cache_salt": "s",
        "repetition_penalty": 1,
        **USAGE,
    }
    assert scene.continuations == [
        {**carried, "prompt": [*PROMPT, *"aé".encode()], "max_tokens": 17, "min_tokens": 2}
    ]
    assert data.startswith(BEGUN) and data.endswith(DONE)
    usage = {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 24}
    assert parsed(data.removeprefix(BEGUN)) == [
        *parsed(delta("stop", content="z")),
        {**HEAD, "choices": [], "usage": {**usage, "prompt_tokens_details": {"cached_tokens": 20}}},
    ]


async def test_a_stream_outlives_two_workers_and_may_run_to_the_end_of_the_context(stage, tmp_path):
    scene = Scene(BEGUN, text("b"))
    events = parsed(await scene.play(stage, tmp_path, chat(**USAGE)))
    assert "".join(each["choices"][0]["delta"]["content"] for each in events[:-1]) == "aébz"
    assert [each["max_tokens"] for each in scene.continuations] == [77, 76]
    assert events[-1]["usage"]["completion_tokens"] == 5


@pytest.mark.parametrize("asked", [None, 70])
async def test_a_continuation_keeps_to_the_limit_that_a_worker_states(stage, tmp_path, asked):
    scene = Scene(BEGUN, limit=30)
    data = await scene.play(stage, tmp_path, chat(max_tokens=asked))
    assert [each["max_tokens"] for each in scene.continuations] == [27]
    assert parsed(data) == parsed(
        BEGUN + delta("stop", content="z")
    )  # with no usage, which it did not ask for


@pytest.mark.parametrize(("asked", "left"), [(None, [27]), (20, [17]), (70, [])])
async def test_where_none_states_it_the_models_own_limit_holds_or_the_answer_fails(
    stage, tmp_path, asked, left
):
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 30}')
    scene = Scene(BEGUN)
    data = await scene.play(stage, tmp_path, chat(max_tokens=asked))
    assert [each["max_tokens"] for each in scene.continuations] == left
    assert (b"its limit is not known" in data) == (not left)


async def test_a_worker_that_was_busy_at_first_may_continue_the_stream(stage, tmp_path):
    scene = Scene(BEGUN)

    async def busy_at_first(exchange):
        first = exchange.target == CHAT and exchange.json["stream"]
        return exchange.reply({}, 503) if first else await scene(exchange)

    workers = [await stage.worker(script, root=write_model(tmp_path)) for script in (busy_at_first, scene)]
    router = await stage.router(*workers, policy="round_robin")
    assert (await router.post(CHAT, json=chat(stream=True))).content.endswith(DONE)
    assert [seen.target for seen in workers[0].requests] == [CHAT, "/tokenize", CHAT, CHAT, COMPLETIONS]


async def test_an_aborted_anthropic_message_does_not_pass_for_a_whole_one(stage):
    async def script(exchange):
        if not exchange.json["stream"]:
            return exchange.reply(b'{"id":"a","type":"message","role":"assistant","content":[]}')
        last = b'{"type":"message_delta","delta":{"stop_reason":null,"stop_sequence":null}}'
        return exchange.stream(b"event: ping\ndata: {}\n\n", b"event: message_delta\ndata: %b\n\n" % last)

    router = await stage.router(await stage.worker(script))
    assert (await router.post("/v1/messages", json=chat(stream=False))).status_code == 502
    streamed = (await router.post("/v1/messages", json=chat(stream=True))).text
    assert "event: error" in streamed and "message_delta" not in streamed


async def test_a_completion_keeps_vllms_default_limit(stage, tmp_path):
    scene = Scene(text("a").replace(b"later", b"first"))
    events = parsed(
        await scene.play(
            stage, tmp_path, {"model": "m", "prompt": [1, 2], "max_completion_tokens": 5}, COMPLETIONS
        )
    )
    assert (scene.continuations[1]["prompt"], scene.continuations[1]["max_tokens"]) == ([1, 2, 97], 15)
    assert events[1] == parsed(text("z", "stop"))[0] | {"id": "first"}


@pytest.mark.parametrize("sent", [b"", DONE])
async def test_an_answer_that_had_ended_needs_no_worker(stage, tmp_path, sent):
    scene = Scene(ended := BEGUN + delta("stop", content="") + sent)
    data = await scene.play(stage, tmp_path, chat(**USAGE))
    usage = {"prompt_tokens": 20, "completion_tokens": 4, "total_tokens": 24}
    assert parsed(data.removeprefix(ended)) == ([] if sent else [{**HEAD, "choices": [], "usage": usage}])
    assert (data.count(DONE), data.endswith(DONE), scene.continuations) == (1, True, [])


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"structured_outputs": {"regex": "a+"}},
        {"seed": 0},
        {"presence_penalty": 0.5},
        {"repetition_penalty": 1.1},
        {"n": 2},
        {"logprobs": True},
        {"include_reasoning": False},
        {"a_field_of_the_future": 1},
        {"sent": delta(reasoning="hm")},
        {"sent": delta(tool_calls=[{"index": 0}])},
        {"ignore_eos": True},
        {"tokens": PROMPT[1:]},
    ],
    ids=lambda fields: next(iter(fields)),
)
async def test_what_cannot_be_resumed_rightly_ends_in_an_error_event(stage, tmp_path, fields):
    begun = BEGUN + fields.get("sent", b"")
    scene = Scene(begun, tokens=fields.get("tokens", PROMPT))
    data = await scene.play(
        stage, tmp_path, chat(**{k: v for k, v in fields.items() if k not in ("sent", "tokens")})
    )
    (last,) = parsed(data.removeprefix(begun))
    assert "cannot be resumed" in last["error"]["message"]
    assert (b"[DONE]" in data, scene.continuations) == (False, [])


@pytest.mark.parametrize("code", [400, 500])
async def test_a_workers_own_error_event_reaches_a_client_that_cannot_be_spared_it(stage, code):
    sent = BEGUN + event({"error": {"message": "why", "code": code}}) + DONE

    async def script(exchange):
        exchange.stream(sent)

    router = await stage.router(*await stage.workers(2, script))
    assert (await router.post(CHAT, json=chat(stream=True, seed=1))).content == sent


async def test_a_healthy_stream_keeps_its_bytes_whatever_its_text(stage):
    sent = (
        b": hello\r\n\r\n"
        + delta(content="error")
        + delta(content='"finish_reason":"abort"')
        + b"data: [DONE]"
    )

    async def script(exchange):
        exchange.stream(sent)

    assert (
        await (await stage.router(await stage.worker(script))).post(CHAT, json=chat(stream=True))
    ).content == sent


def test_pieces_keep_the_cuts_that_the_model_made(tmp_path):
    tokenizer = encoder_for(tmp_path, merges=[("a", "b"), ("Ċ", "Ċ")]).tokenizer
    assert tokenizer.encode_pieces(["a", "b", "ab", "\n", "\n\n"]) == [97, 98, END + 1, 10, END + 2]


def test_a_transcript_is_packed_and_bounded(monkeypatch):
    monkeypatch.setattr(transcript, "MAX_PACKED_BYTES", 20_000)
    kept, events = Transcript(), [delta(content=str(number)) for number in range(10_000)]
    for each in events[:1000]:
        kept.add(each)
    assert kept.read() == b"".join(events[:1000])
    for each in events:
        kept.add(each)
    assert kept.read() is None
