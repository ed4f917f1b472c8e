"""One streamed question in each of the four APIs, through its maker's client."""

from dataclasses import dataclass, field

import anthropic
import openai

APIS = ("chat", "completions", "messages", "responses")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = {
    "chat": [{"type": "function", "function": {"name": "read", "parameters": SCHEMA}}],
    "messages": [{"name": "read", "input_schema": SCHEMA}],
    "responses": [
        {"type": "function", "name": "read", "parameters": SCHEMA, "strict": False},
        {"type": "custom", "name": "apply_patch"},
        {"type": "web_search"},
    ],
}


@dataclass
class Asked:
    """It fills as the stream comes."""

    text: str = ""
    reasoning: str = ""
    deltas: int = 0
    ids: set = field(default_factory=set)
    ending: str = ""
    # Of the prompt, of its hit and of the answer.
    tokens: tuple = ()

    def add(self, text=None, reasoning=None):
        self.text += text or ""
        self.reasoning += reasoning or ""
        self.deltas += bool(text or reasoning)

    @property
    def answer(self):
        """What a fault must not change."""
        return self.reasoning, self.text, len(self.ids), self.ending, self.tokens[0], self.tokens[2]


async def ask(api, url, model, text, limit, *, into=None, tools=False, stop=None, effort=None):
    asked = into or Asked()
    fields = {"temperature": 0}
    if tools:
        fields["tools"] = TOOLS[api]
    if stop:
        fields["stop_sequences" if api == "messages" else "stop"] = [stop]
    if api == "messages":
        async with anthropic.AsyncAnthropic(base_url=url, api_key="-", max_retries=0) as client:
            await _messages(client, asked, model, text, limit, fields, effort)
    else:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0) as client:
            await {"chat": _chat, "completions": _completions, "responses": _responses}[api](
                client, asked, model, text, limit, fields, effort
            )
    return asked


async def _chat(client, asked, model, text, limit, fields, effort):
    options = {"max_tokens": limit, "stream": True, "stream_options": {"include_usage": True}}
    if effort:
        options["reasoning_effort"] = effort
    messages = [{"role": "user", "content": text}]
    await _read_choices(
        await client.chat.completions.create(model=model, messages=messages, extra_body=fields, **options),
        asked,
    )


async def _completions(client, asked, model, text, limit, fields, effort):
    body = {"model": model, "prompt": text, "max_tokens": limit, "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    kind = openai.types.Completion
    chunks = await client.post(
        "/completions", body=body, cast_to=kind, stream=True, stream_cls=openai.AsyncStream[kind]
    )
    await _read_choices(chunks, asked)


async def _read_choices(chunks, asked):
    async for chunk in chunks:
        asked.ids.add(chunk.id)
        for choice in chunk.choices:
            if delta := getattr(choice, "delta", None):
                asked.add(delta.content, getattr(delta, "reasoning", None))
            else:
                asked.add(choice.text)
            asked.ending = choice.finish_reason or asked.ending
        if usage := chunk.usage:
            hit = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
            asked.tokens = usage.prompt_tokens, hit, usage.completion_tokens


async def _messages(client, asked, model, text, limit, fields, effort):
    if effort:
        fields |= (
            {"thinking": {"type": "disabled"}} if effort == "none" else {"output_config": {"effort": effort}}
        )
    messages, kinds = [{"role": "user", "content": text}], []
    async with client.messages.stream(
        model=model, max_tokens=limit, messages=messages, extra_body=fields
    ) as stream:
        async for event in stream:
            kinds.append(event.type)
            asked.add(
                event.text if event.type == "text" else None,
                event.thinking if event.type == "thinking" else None,
            )
        message = await stream.get_final_message()
    assert (kinds.count("message_start"), kinds.count("message_stop")) == (1, 1)
    assert kinds.count("content_block_start") == kinds.count("content_block_stop") == len(message.content)
    blocks = [getattr(block, block.type) for block in message.content]
    assert blocks == list(filter(None, [asked.reasoning, asked.text]))
    usage = message.usage
    hit = usage.cache_read_input_tokens or 0
    asked.tokens = (
        usage.input_tokens + hit + (usage.cache_creation_input_tokens or 0),
        hit,
        usage.output_tokens,
    )
    asked.ids.add(message.id)
    asked.ending = message.stop_reason


async def _responses(client, asked, model, text, limit, fields, effort):
    if effort:
        fields["reasoning"] = {"effort": effort}
    events = []
    async for event in await client.responses.create(
        model=model, input=text, max_output_tokens=limit, stream=True, extra_body=fields
    ):
        events.append(event)
        if event.type == "response.output_text.delta":
            asked.add(event.delta)
        elif event.type == "response.reasoning_text.delta":
            asked.add(reasoning=event.delta)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [item.content[0].text for item in response.output] == list(
        filter(None, [asked.reasoning, asked.text])
    )
    for event in events:
        if hasattr(event, "item_id"):
            assert event.item_id == response.output[event.output_index].id
    usage = response.usage
    asked.tokens = usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens
    asked.ids = {event.response.id for event in events if hasattr(event, "response")}
    asked.ending = response.status
