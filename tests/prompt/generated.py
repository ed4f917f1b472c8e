"""Seeded requests in each API's form, with the blocks, items and tools that coding agents send."""

import json
import random

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
BILLING = "x-anthropic-billing-header: cc_version=2; cch=1f;"
TEXTS = ("Fix the bug.", "Grüße, 世界!", " spaces around ", "two\n\nlines\n", '{"a": "<b> & \\"c\\""}', "42")


class Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.pick = self.rng.choice
        self._calls = 0

    def text(self):
        return self.pick(TEXTS)

    def sometimes(self, **fields):
        return {name: value for name, value in fields.items() if self.rng.random() < 0.4}

    def some(self, *items):
        return [item for item in items if self.rng.random() < 0.5]

    def call_id(self):
        self._calls += 1
        return f"call{self._calls:05}"

    def turns(self, first, turn):
        return [*first, *(item for _ in range(self.rng.randrange(3)) for item in turn())]

    def request(self, path):
        build = {
            "/v1/chat/completions": self.chat,
            "/v1/messages": self.messages,
            "/v1/responses": self.responses,
        }
        return json.loads(json.dumps(build[path]()))

    def chat(self):
        def turn():
            thought = self.sometimes(reasoning=self.text())
            if self.pick([True, False]):
                return [{"role": "assistant", "content": self.text(), **thought}, user()]
            call_id = self.call_id()
            function = {"name": "read", "arguments": json.dumps({"path": self.text()})}
            calls = [{"id": call_id, "type": "function", "function": function}]
            result = {"role": "tool", "tool_call_id": call_id, "content": self.text()}
            return [{"role": "assistant", "tool_calls": calls, **thought}, result]

        def user():
            return {
                "role": "user",
                "content": self.pick([self.text(), [{"type": "text", "text": self.text()}]]),
            }

        function = {
            "name": "read",
            "parameters": SCHEMA,
            **self.sometimes(description=self.text(), strict=True),
        }
        first = [*self.some({"role": "system", "content": self.text()}), user()]
        options = self.sometimes(
            tools=[{"type": "function", "function": function}],
            reasoning_effort=self.pick(["none", "high"]),
        )
        return {"messages": self.turns(first, turn), **options}

    def messages(self):
        def text():
            return {
                "type": "text",
                "text": self.text(),
                **self.sometimes(cache_control={"type": "ephemeral"}),
            }

        def tool(name):
            schema = self.pick([SCHEMA, {"properties": {}}])
            more = self.sometimes(description=self.text(), strict=True, defer_loading=True)
            return {"name": name, "input_schema": schema, **more}

        def turn():
            thoughts = self.some(
                {"type": "thinking", "thinking": self.text(), "signature": "s"},
                {"type": "redacted_thinking", "data": "x"},
            )
            if self.pick([True, False]):
                said = [{"role": "assistant", "content": [*thoughts, text()]}, user()]
                return said + self.some(
                    {"role": "system", "content": self.pick([self.text(), [text(), change()]])}
                )
            call_id = self.call_id()
            call = {
                "type": "tool_use",
                "id": call_id,
                "name": "read",
                "input": self.sometimes(path=self.text()),
            }
            reference = {"type": "tool_reference", "tool_name": "search"}
            content = self.pick([self.text(), [text(), text()], [reference], None])
            result = {
                "type": "tool_result",
                "tool_use_id": call_id,
                "content": content,
                **self.sometimes(is_error=True),
            }
            return [
                {"role": "assistant", "content": [*thoughts, *self.some(text()), call]},
                {"role": "user", "content": [result, *self.some(text())]},
            ]

        def change():
            named = {"type": "tool_reference", "name": "search"}
            defined = {"type": "tool_definition", "definition": tool("write")}
            additions = [{"type": "tool_addition", "tool": each} for each in (named, defined)]
            if not tools:
                return additions[1]
            return self.pick([*additions, {"type": "tool_removal", "tool": named}])

        def user():
            return {"role": "user", "content": self.pick([self.text(), [text()], [text(), text()]])}

        tools = self.pick([None, [], [tool("read"), tool("search")], [tool("read"), tool("search")]])
        options = self.sometimes(
            system=self.pick([self.text(), [{"type": "text", "text": BILLING}, text(), text()]]),
            thinking=self.pick(
                [{"type": "disabled"}, {"type": "adaptive"}, {"type": "enabled", "budget_tokens": 1024}]
            ),
            output_config={"effort": "high"},
            metadata={"user_id": "u"},
            context_management={"edits": []},
        )
        return {
            "model": "m",
            "max_tokens": 2000,
            "messages": self.turns([user()], turn),
            "tools": tools,
            **options,
        }

    def responses(self):
        def said(role):
            parts = [{"type": "input_text", "text": self.text()} for _ in range(self.pick([1, 2]))]
            return {
                **self.sometimes(type="message"),
                "role": role,
                "content": self.pick([self.text(), parts]),
            }

        def answer(**more):
            content = self.pick([self.text(), [{"type": "output_text", "text": self.text()}]])
            return {"type": "message", "role": "assistant", "content": content, **more}

        def function(name):
            more = self.sometimes(description=self.text(), defer_loading=True)
            return {"type": "function", "name": name, "parameters": SCHEMA, "strict": False, **more}

        def turn():
            summary = [{"type": "summary_text", "text": self.text()}]
            content = self.sometimes(content=[{"type": "reasoning_text", "text": self.text()}])
            items = self.some({"type": "reasoning", "summary": self.pick([[], summary]), **content})
            call = {"call_id": self.call_id(), "name": "read"}
            output = {
                "call_id": call["call_id"],
                "output": self.pick([self.text(), [{"type": "input_text", "text": "ok"}]]),
            }
            arguments = json.dumps({"path": self.text()})
            called = [
                {
                    "type": "function_call",
                    **call,
                    "arguments": arguments,
                    **self.sometimes(namespace="files"),
                },
                {"type": "function_call_output", **output},
            ]
            custom = [
                {"type": "custom_tool_call", **call, "input": self.text()},
                {"type": "custom_tool_call_output", **output},
            ]
            return items + self.pick([[answer(), said("user")], called, [answer(), *called], custom])

        custom = {
            "type": "custom",
            "name": "apply_patch",
            **self.sometimes(description=self.text(), format={"type": "text"}),
        }
        inner = [function("read"), {"type": "custom", "name": "raw"}]
        namespace = {"type": "namespace", "name": "files", "description": "Files.", "tools": inner}
        items = self.turns([*self.some(said("developer")), said("user")], turn)
        if self.rng.random() < 0.1:
            items.append(answer(status="incomplete") | {"content": [{"type": "output_text", "text": "So"}]})
        options = self.sometimes(instructions=self.text(), reasoning={"effort": self.pick(["none", "high"])})
        tools = self.some(function("read"), custom, namespace, {"type": "web_search"})
        return {"input": self.pick([items, items, items, self.text()]), "tools": tools, **options}


class HarmonyGenerator(Generator):
    """Only what vLLM accepts for gpt-oss, with long texts and with more kinds of schema and message."""

    def text(self):
        pieces = (
            *TEXTS,
            "<|end|>",
            "it's",
            "'ll",
            "Ab",
            "\n",
            "\r\n",
            "  ",
            "/",
            "_",
            "e\u0301",
            "\u3002",
            "7",
        )
        return "".join(self.rng.choices(pieces, k=self.pick([1, 1, 1, 2, 2, 3, 3, 3, 3, 400])))

    def schema(self):
        properties = self.sometimes(
            unit={"type": "string", "enum": ["c", "f"], "default": "c", "description": self.text()},
            sizes={"type": "array", "items": {"type": "number"}, "default": [1.5]},
            either={"oneOf": [{"type": "integer"}, SCHEMA]},
            inner=SCHEMA,
            maybe={"type": ["string", "null"]},
        )
        return {"type": "object", "properties": properties}

    def functions(self, schema_key):
        return [
            {"name": name, schema_key: self.schema(), **self.sometimes(description=self.text())}
            for name in self.some("read", "write_file", "search")
        ]

    def effort(self):
        return self.pick(["low", "medium", "high"])

    def parts(self):
        return [{"type": "text", "text": self.text()} for _ in range(self.pick([1, 2]))]

    def chat(self):
        request = super().chat()
        for message in request["messages"]:
            message |= self.sometimes(content=self.pick([self.text(), self.parts(), ""]))
            if "reasoning" in message and self.pick([True, False]):
                message["reasoning_content"] = message.pop("reasoning")
        request["messages"] += self.some({"role": self.pick(["system", "developer"]), "content": self.text()})
        tools = [{"type": "function", "function": each} for each in self.functions("parameters")]
        options = self.sometimes(reasoning_effort=self.effort())
        if tools:
            options |= {"tools": tools, **self.sometimes(tool_choice="none")}
        return {"messages": request["messages"], **options}

    def responses(self):
        request = super().responses()
        request["tools"] = [{"type": "function", **each} for each in self.functions("parameters")]
        if "reasoning" in request:
            request["reasoning"] = {"effort": self.effort()}
        if isinstance(request["input"], list):
            request["input"] = [item for item in request["input"] if "custom" not in item.get("type", "")]
            for item in request["input"]:
                if "output" in item:
                    item["output"] = self.text()
        return request


def harmony_requests(path, count):
    return [HarmonyGenerator(seed).request(path) for seed in range(count)]


def requests(path, count):
    return [Generator(seed).request(path) for seed in range(count)]
