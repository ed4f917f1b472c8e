"""Resuming through a worker's parsers: reasoning, tool calls and stop strings, on scripted workers."""

import asyncio
import json

import anthropic
import openai
import pytest

from kvrouter.protocols.body import Body
from kvrouter.protocols.prompts import Chat
from kvrouter.protocols.resuming.broken import Rest
from kvrouter.protocols.resuming.messages import BrokenMessage
from kvrouter.protocols.resuming.seam import NotResumable
from kvrouter.protocols.routes import ROUTES
from kvrouter.vllm import resuming
from tests.prompt.models import THINKING_TEMPLATE, body, encoder_for, write_model
from tests.support.clients import Asked, ask
from tests.support.replies import frame, named
from tests.support.scripted import DONE
from tests.support.stage import CHAT, COMPLETIONS

EACH_API = pytest.mark.parametrize("api", ["chat", "messages", "responses"])
THINK, SAY, CALL = "reasoning", "content", "call"


def chat_events(name, parts, prompt_tokens):
    """Each API's events for these parts, as vLLM writes them: those up to the last delta, and the others."""

    def chunk(delta, reason=None):
        return frame({"id": name, "choices": [{"index": 0, "delta": delta, "finish_reason": reason}]})

    call = {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "read", "arguments": "{"}}]}
    deltas = [call if kind == CALL else {kind: text} for kind, text in parts]
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(parts), "total_tokens": 0}
    begun = [chunk({"role": "assistant", "content": ""}), *map(chunk, deltas)]
    return begun, [chunk({}, "stop"), frame({"id": name, "choices": [], "usage": usage}), DONE]


def messages_events(name, parts, prompt_tokens):
    usage = {"input_tokens": prompt_tokens, "output_tokens": len(parts)}
    events, closing, last, index = (
        [named("message_start", message={"id": name, "content": [], "usage": usage})],
        [],
        None,
        -1,
    )
    for kind, text in parts:
        key = {THINK: "thinking", SAY: "text", CALL: "tool_use"}[kind]
        if kind != last:
            last, index = kind, index + 1
            events += [
                *closing,
                named("content_block_start", index=index, content_block={"type": key, key: "", "input": {}}),
            ]
            closing = [named("content_block_stop", index=index)]
        delta = (
            {"type": "input_json_delta", "partial_json": text}
            if kind == CALL
            else {"type": f"{key}_delta", key: text}
        )
        events.append(named("content_block_delta", index=index, delta=delta))
    ending = named("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
    return events, [*closing, ending, named("message_stop")]


def responses_events(name, parts, prompt_tokens):
    events, items = [("created", {"response": {"id": name, "output": []}})], []
    for number, (kind, text) in enumerate(parts):
        if not number or kind != parts[number - 1][0]:
            if items:
                events.append(("output_item.done", {"output_index": len(items) - 1, "item": items[-1]}))
            item_type = {THINK: "reasoning", SAY: "message", CALL: "function_call"}[kind]
            item = {"id": f"{name}{number}", "type": item_type}
            events.append(("output_item.added", {"output_index": len(items), "item": item}))
            items.append(
                {
                    **item,
                    "content": [{"type": "reasoning_text" if kind == THINK else "output_text", "text": ""}],
                }
            )
        items[-1]["content"][0]["text"] += text
        delta = {THINK: "reasoning_text", SAY: "output_text", CALL: "function_call_arguments"}[kind]
        events.append(
            (f"{delta}.delta", {"output_index": len(items) - 1, "item_id": items[-1]["id"], "delta": text})
        )
    begun = len(events)
    if items:
        events.append(("output_item.done", {"output_index": len(items) - 1, "item": items[-1]}))
    usage = {
        "input_tokens": prompt_tokens,
        "output_tokens": len(parts) or 1,
        "input_tokens_details": {"cached_tokens": 0},
    }
    events.append(
        ("completed", {"response": {"id": name, "status": "completed", "output": items, "usage": usage}})
    )
    frames = [
        named(f"response.{kind}", sequence_number=n, **fields) for n, (kind, fields) in enumerate(events)
    ]
    return frames[:begun], frames[begun:]


EVENTS = {CHAT: chat_events, "/v1/messages": messages_events, "/v1/responses": responses_events}


class Scene:
    """The first worker sends `begun` and dies. Each later stream has the next of `rests`."""

    def __init__(self, begun, *rests, takes_ids=True, template=THINKING_TEMPLATE):
        self.begun, self.rests, self.takes_ids, self.template = begun, list(rests), takes_ids, template
        self.continued_from = []

    def tokens(self, path, data):
        prompt = self.encoder.encode(ROUTES[path](Body(data)))
        return prompt.token_ids(prompt.exact)

    async def __call__(self, exchange):
        path, request = exchange.target, exchange.json
        if path == "/tokenize":
            return exchange.reply(
                {
                    "tokens": self.tokens(COMPLETIONS if "prompt" in request else CHAT, exchange.body),
                    "max_model_len": 1000,
                }
            )
        if "min_tokens" in request and not request["stream"]:
            return exchange.reply(
                {"error": {"message": "min_tokens must be less than or equal to max_tokens=99"}}, 400
            )
        given = request.get("kv_transfer_params", {}).get("prompt_token_ids")
        ids = given if given and self.takes_ids else self.tokens(path, exchange.body)
        if not request["stream"]:
            counts = dict.fromkeys(("prompt_tokens", "input_tokens"), len(ids)) | {
                "completion_tokens": 1,
                "output_tokens": 1,
            }
            return exchange.reply({"usage": counts})
        if given:
            self.continued_from.append(bytes(given[len(self.prompt) :]).decode())
            first, last = EVENTS[path]("later", self.rests.pop(0), len(ids))
            return exchange.stream(*first, *last)
        self.prompt = ids
        exchange.start_stream()
        exchange.write(b"".join(EVENTS[path]("first", self.begun, len(ids))[0]))
        await asyncio.sleep(0.02)
        return exchange.drop()

    async def play(self, stage, folder, api, **options):
        self.encoder = encoder_for(folder, chat_template=self.template)
        self.router = await stage.router(*await stage.workers(2, self, root=str(folder)))
        self.asked = Asked()
        return await ask(api, self.router.url, "m", "hi", 99, into=self.asked, tools=True, **options)

    async def fails(self, stage, folder, api, why, **options):
        with pytest.raises((openai.APIError, anthropic.APIError), match=why) as caught:
            await self.play(stage, folder, api, **options)
        assert ("api_error" if api == "messages" else "server_error") in json.dumps(caught.value.body)
        assert await self.router.metric("kvrouter_broken_streams_total", outcome="unresumable") == 1


@EACH_API
@pytest.mark.parametrize(
    ("begun", "rest", "written"),
    [
        ([(THINK, "Let"), (THINK, " me")], [(THINK, " see."), (SAY, "Yes.")], "Let me"),
        ([(THINK, "Let me see."), (SAY, "Yes")], [(SAY, ".")], "Let me see.\n</think>\n\nYes"),
        ([(THINK, "Let me see."), (SAY, "Yes.")], [], "Let me see.\n</think>\n\nYes."),
    ],
    ids=["within reasoning", "after it", "at the answer's end"],
)
async def test_reasoning_goes_on_in_its_own_part(stage, tmp_path, api, begun, rest, written):
    scene = Scene(begun, rest)
    asked = await scene.play(stage, tmp_path, api)
    assert (asked.reasoning, asked.text, asked.ids) == ("Let me see.", "Yes.", {"first"})
    assert (scene.continued_from, asked.tokens[0]) == ([written], len(scene.prompt))


@EACH_API
@pytest.mark.parametrize("kind", [THINK, SAY])
async def test_a_tool_call_may_follow_the_seam(stage, tmp_path, api, kind):
    scene = Scene([(kind, "I look.")], [(CALL, "{}")])
    scene.encoder = encoder_for(tmp_path, chat_template=THINKING_TEMPLATE)
    router = await stage.router(*await stage.workers(2, scene, root=str(tmp_path)))
    path = {"chat": CHAT}.get(api, f"/v1/{api}")
    tools = [{"type": "function", "function": {"name": "f"}, "name": "f", "input_schema": {}}]
    request = {
        "model": "m",
        "stream": True,
        "tools": tools,
        "input" if api == "responses" else "messages": [{"role": "user", "content": "hi"}],
    }
    text = (await router.post(path, json=request)).text
    second = {
        "chat": '"tool_calls"',
        "messages": '"index":1,"content_block"',
        "responses": '"output_index":1,"item"',
    }
    assert second[api] in text and "error" not in text


@EACH_API
@pytest.mark.parametrize(
    ("rests", "continued_from", "text"),
    [
        ([[(SAY, " Pa"), (SAY, "ris")]], ["In"], "In Paris"),
        ([[(SAY, " Rome")], [(SAY, "ma")]], ["In", "In Par"], "In Parma"),
        ([[], [(SAY, "ma")]], ["In", "In Par"], "In Parma"),
    ],
    ids=["again", "as another", "not at all"],
)
async def test_with_stop_strings_the_last_word_is_generated_again(
    stage, tmp_path, api, rests, continued_from, text
):
    scene = Scene([(SAY, "In"), (SAY, " Par")], *rests)
    asked = await scene.play(stage, tmp_path, api, stop="END", effort="none")
    assert (asked.text, scene.continued_from) == (text, continued_from)


@EACH_API
@pytest.mark.parametrize(
    ("scene", "why"),
    [
        (lambda: Scene([(SAY, "I look."), (CALL, "{")]), "begun a tool call"),
        (lambda: Scene([(SAY, "So")], takes_ids=False), "take no token ids"),
        (lambda: Scene([(SAY, "So")], [(THINK, " it is")]), "lost track"),
        (lambda: Scene([(THINK, "So")], [(SAY, " it is")]), "lost track"),
        (
            lambda: Scene(
                [(THINK, "Hm"), (SAY, "So")], template="{% for m in messages %}{{ m.content }}{% endfor %}"
            ),
            "does not write",
        ),
        (
            lambda: Scene([(THINK, "Hm")], template="{% for m in messages %}{{ m.content }}{% endfor %}"),
            "does not write",
        ),
    ],
    ids=[
        "in a tool call",
        "an older worker",
        "text taken for reasoning",
        "reasoning taken for text",
        "no reasoning",
        "only reasoning",
    ],
)
async def test_where_it_cannot_be_exact_the_client_gets_its_apis_retryable_error(
    stage, tmp_path, api, scene, why
):
    await scene().fails(stage, tmp_path, api, why)


@EACH_API
async def test_a_stop_string_across_the_seam_does_not_pass_unseen(stage, tmp_path, api):
    scene = Scene([(SAY, "The EN")], [(SAY, " other")], [(SAY, "D and on")])
    await scene.fails(stage, tmp_path, api, "stop string began", stop="END", effort="none")
    assert scene.asked.text == "The EN"


async def test_newlines_that_the_model_began_its_reasoning_with_are_kept(stage, tmp_path):
    scene = Scene([(THINK, "\n"), (THINK, "So")], [(THINK, " it is")])
    await scene.play(stage, tmp_path, "chat")
    assert scene.continued_from == ["\nSo"]


async def test_a_doubted_tokenizer_is_not_used_for_the_shown_text(stage, tmp_path):
    router = await stage.router(await stage.worker(root=write_model(tmp_path)))
    prompts = router.inner._prompts
    assert prompts.encoder("m")
    prompts.doubt("m")
    assert prompts.encoder("m") is None


def test_an_answer_that_continues_a_message_of_its_prompt_has_no_stand_in():
    with pytest.raises(NotResumable):
        resuming.stand_in(Chat(messages=[], add_generation_prompt=False, continue_final_message=True))


@pytest.mark.parametrize(("left", "kept"), [(2001, True), (2000, False)])
def test_a_thinking_budget_stays_under_the_continuations_limit(left, kept):
    request = ROUTES["/v1/messages"](body({"thinking": {"type": "enabled", "budget_tokens": 2000}}))
    broken = BrokenMessage(request, b"".join(messages_events("first", [(THINK, "Hm")], 5)[0]))
    assert ("thinking" in broken.continuation(Rest([1], [2], 1, left, "")).body.fields) == kept
