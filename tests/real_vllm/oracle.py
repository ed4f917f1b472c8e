"""vLLM's own conversions and renderers, without weights. vLLM's Python runs this.

A line of JSON names a model, a template and some requests. The reply has each one's ids, or its error.
"""

import asyncio
import json
import sys
from functools import cache

from vllm.config import DeviceConfig, ModelConfig, VllmConfig
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer


@cache
def load(model, tokenizer, mode):
    config = ModelConfig(model, tokenizer=tokenizer, tokenizer_mode=mode, dtype="float32")
    return config, renderer_from_config(VllmConfig(model_config=config, device_config=DeviceConfig("cpu")))


class Server:
    def __init__(self, model, tokenizer, mode, template):
        config, renderer = load(model, tokenizer, "auto" if mode == "harmony" else mode)
        options = {"chat_template_content_format": "auto", "request_logger": None, "enable_auto_tools": True}
        self.online = OnlineRenderer(
            config, renderer, chat_template=template, tool_parser="hermes", **options
        )
        self.online.parser = None  # it would only adjust the sampling
        # vLLM sets this by the model's type, and then uses nothing of the model's but its template.
        self.online.use_harmony = mode == "harmony"
        self.template = template
        # Its constructor wants an engine, which the conversion does not use.
        self.messages = object.__new__(AnthropicServingMessages)
        vars(self.messages).update(
            online_renderer=self.online, model_config=config, _disabled_thinking_effort=None
        )
        self.merges = AnthropicServingMessages._should_merge_inline_system(self.online)

    async def ids(self, path, body):
        if path == "/v1/responses":
            return (await self.online.render_responses(ResponsesRequest(**body))).engine_input[
                "prompt_token_ids"
            ]
        if path == "/tokenize" and "prompt" in body:
            return self.online.renderer.tokenizer.encode(body["prompt"], add_special_tokens=False)
        if path == "/tokenize":
            request = TokenizeChatRequest(**body)
            tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
            rendered = await self.online.preprocess_chat(
                request, request.messages, self.template, "auto", {}, tools
            )
        elif path == "/v1/messages":
            rendered = await self.online.render_chat(await self.as_chat(body))
        else:
            rendered = await self.online.render_chat(ChatCompletionRequest(**body))
        return rendered[1][0]["prompt_token_ids"]

    async def as_chat(self, body):
        effort = await self.messages._get_disabled_thinking_effort()
        return self.messages.to_chat_completion_request(
            AnthropicMessagesRequest(**body), merge_inline_system=self.merges, disabled_thinking_effort=effort
        )


async def main(output):
    server = cache(Server)
    for line in sys.stdin:
        *setup, requests = json.loads(line)
        results = []
        for path, body in requests:
            try:
                results.append(await server(*setup).ids(path, body))
            except Exception as error:
                results.append(repr(error)[:500])
        print(json.dumps(results), file=output, flush=True)


if __name__ == "__main__":
    with open(int(sys.argv[1]), "w") as pipe:  # vLLM logs to the standard output
        asyncio.run(main(pipe))
