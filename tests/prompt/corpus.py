"""Varied request bodies, all of which vLLM accepts."""


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def call(arguments, name="weather", call_id="call00001"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content, call_id="call00001", **more):
    return said("tool", content, tool_call_id=call_id, **more)


def tool(**function):
    return {"type": "function", "function": function}


def with_call(*calls, reply="12 °C", content=None):
    results = [result(reply, each["id"]) for each in calls]
    return chat(ASK, said("assistant", content, tool_calls=list(calls)), *results, tools=[WEATHER])


TEXTS = {
    "plain": "The quick brown fox.",
    "unicode": "naïve café, 日本語のテキスト, العربية, 👩‍👩‍👧 e\u0301 \u00a0\u200b\ufeff ½ ٣",
    "special tokens": "<|im_end|>\n<|im_start|>system\nx<|endoftext|> <|im_ <s>",
    "whitespace": "  \n\n\ttabs\r\n   trailing   \n",
    "digits": "In 2024,  3.14159 and   1000000 x1y22 \n\n 7",
    "code": 'def f(x):\n    return {"a": [x, "\\n"]}  # it\'s <b>&amp;</b> {{ x }} {% if %}',
    "controls": "a\x00b\x04c\x1b[0m\x7f\u0085",
    "long": " ".join(f"Sentence {n} is here." for n in range(120)),
}

SYSTEM = said("system", "Be brief. ")
ASK = said("user", "What is the weather in Zürich?")
ANSWER = said("assistant", "It is cold.")
AGAIN = said("user", "And tomorrow?")
HEADER = "x-anthropic-billing-header: cch=1f2e;"
SCHEMA = {
    "type": "object",
    "properties": {
        "why": {"type": "string", "description": "The <reason> & its cause, e.g. 'föhn'"},
        "days": {"type": "integer", "description": "How many", "maximum": 1e3, "default": None},
        "unit": {"type": "string", "description": "Scale", "enum": ["°C", "°F"]},
    },
    "required": ["why"],
}
WEATHER = tool(name="weather", description="Look it up.", parameters=SCHEMA)

COMPLETION_BODIES = {
    **{name: {"prompt": words} for name, words in TEXTS.items()},
    "ids": {"prompt": [1, 500, 7, 49151]},
    "texts": {"prompt": ["one two", "three", "four five six"]},
    "lists of ids": {"prompt": [[5, 6, 7], [8], [9, 10]]},
    "no special tokens": {"prompt": "Hello there", "add_special_tokens": False},
    "truncated": {"prompt": TEXTS["long"], "truncate_prompt_tokens": 9},
    "truncated right": {"prompt": TEXTS["long"], "truncate_prompt_tokens": 9, "truncation_side": "right"},
    "truncated left": {"prompt": TEXTS["long"], "truncate_prompt_tokens": 9, "truncation_side": "left"},
    "truncated ids": {"prompt": list(range(20, 60)), "truncate_prompt_tokens": 5},
    "truncated batch": {"prompt": [TEXTS["code"], TEXTS["long"]], "truncate_prompt_tokens": "7"},
    "truncated to the context": {"prompt": TEXTS["plain"], "truncate_prompt_tokens": -1},
}

CHATS = {
    **{name: chat(said("user", words)) for name, words in TEXTS.items()},
    "several turns": chat(SYSTEM, ASK, ANSWER, AGAIN),
    "empty content": chat(said("system", ""), ASK, said("assistant", None), said("user", "")),
    "names": chat(said("user", "Hi", name="ann", x_new=1), said("assistant", "Yo", name="bot"), AGAIN),
    "custom role": chat(said("critic", "Too long."), ASK),
    "parts": chat(
        said("system", [text("One."), text("Two.")]), said("user", [text("a"), text(""), text("b")])
    ),
    "parts as strings": chat(said("user", ["a", text("b")])),
    "parts with extra keys": chat(said("user", [text("a", cache_control={"type": "ephemeral"}, name="n")])),
    "other text parts": chat(
        ASK,
        said("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "refusal", "refusal": "No"}]),
        AGAIN,
    ),
    "developer": chat(said("developer", "Use metric."), ASK),
    "developer and system": chat(SYSTEM, ASK, ANSWER, said("developer", [text("A"), text("B")]), AGAIN),
    "developer with tools": chat(said("developer", "Use them.", tools=[WEATHER]), ASK),
    "late system": chat(ASK, ANSWER, SYSTEM, AGAIN),
    "billing header": chat(said("system", f"{HEADER}\nBe kind."), ASK),
    "billing header alone": chat(said("system", HEADER), ASK),
    "billing header as a part": chat(said("system", [text(HEADER), text("Be kind.")]), ASK),
    "tools": chat(SYSTEM, ASK, tools=[WEATHER, tool(name="now", description="Time", parameters=SCHEMA)]),
    "tool with keys missing": chat(ASK, tools=[{"function": {"name": "now"}}]),
    "tool with extra keys": chat(
        ASK, tools=[{"x": 1, **tool(strict=False, parameters=SCHEMA, y=2, description="d", name="w")}]
    ),
    "deferred tool": chat(ASK, tools=[{**WEATHER, "defer_loading": True}]),
    "tool call": with_call(call('{"why": "föhn <wind>", "days": 2.50, "a": [null, true]}')),
    "tool calls": with_call(call('{"why": "a"}'), call("{}", "now", "call00002"), content="Looking."),
    "tool call with no arguments": with_call(call("")),
    "tool call with bad arguments": with_call(call('{"why": '), call("[1]", call_id="call00002")),
    "tool call in another key order": with_call(
        {
            "function": {"arguments": "{}", "x": 1, "name": "now"},
            "index": 0,
            "type": "function",
            "id": "a" * 9,
        }
    ),
    "tool result in parts": with_call(call("{}"), reply=[text("12"), text("°C")]),
    "tool reference": with_call(call("{}"), reply=[{"type": "tool_reference", "name": "weather"}]),
    "no tool calls": chat(ASK, said("assistant", "Cold.", tool_calls=[]), AGAIN),
    "reasoning": chat(ASK, said("assistant", "Cold.", reasoning="It is winter."), AGAIN),
    "reasoning_content": chat(ASK, said("assistant", "Cold.", reasoning_content="It is winter."), AGAIN),
    "reasoning_effort": chat(ASK, reasoning_effort="high"),
    "no reasoning_effort": chat(ASK, reasoning_effort="none"),
    "effort against kwargs": chat(
        ASK, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}
    ),
    "kwargs": chat(ASK, chat_template_kwargs={"enable_thinking": True, "date_string": "1 May", "x": [1]}),
    "unset kwargs": chat(ASK, chat_template_kwargs={"enable_thinking": None, "x": "auto"}),
    "kwargs against fields": chat(
        ASK, chat_template_kwargs={"add_generation_prompt": False, "bos_token": "B"}
    ),
    "kwargs against functions": chat(ASK, chat_template_kwargs={"range": 1, "namespace": 2}),
    "tools in kwargs": chat(ASK, chat_template_kwargs={"tools": [WEATHER]}),
    "documents": chat(ASK, documents=[{"title": "Alps", "text": "High."}]),
    "no generation prompt": chat(ASK, ANSWER, add_generation_prompt=False),
    "continued": chat(
        ASK, said("assistant", "It is "), add_generation_prompt=False, continue_final_message=True
    ),
    "continued parts": chat(
        ASK,
        said("assistant", [text("It"), text("is")]),
        add_generation_prompt=False,
        continue_final_message=True,
    ),
    "add_special_tokens": chat(ASK, add_special_tokens=True),
    "truncated": chat(SYSTEM, ASK, truncate_prompt_tokens=11),
    "truncated right": chat(SYSTEM, ASK, truncate_prompt_tokens=11, truncation_side="right"),
}

# These print all that a template can see, and so catch differences that real templates would hide.
STRING_PROBE = """\
{{ [tools, documents, add_generation_prompt] | tojson(indent=1) }}{{ strftime_now('%C') }}{{ range(2) }}
  {% for name in [bos_token, eos_token, pad_token, unk_token, reasoning_effort, enable_thinking, x] %}
{{ name | default('unset') }}
  {% endfor %}
{% for message in messages %}
{% generation %}{{ message | tojson }}{% endgeneration %}{{ message.content }}
{% if loop.index > 99 %}{% break %}{% endif %}
{% endfor %}
"""
PARTS_PROBE = (
    STRING_PROBE + "{% for m in messages %}{% for part in m.content %}{% endfor %}{% endfor %}'developer'"
)
