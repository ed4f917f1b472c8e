"""Streams of all four APIs outlive a kill -9 of real vLLM, with its reasoning and tool parsers on."""

import asyncio
import json
import os
import signal

import pytest

from kvrouter import Policy
from kvrouter.prompt.files import ModelFiles, TokenizerSource
from tests.prompt.models import THINKING_TEMPLATE, added_token
from tests.real_vllm.workers import MODEL, Worker, running
from tests.support.clients import Asked, ask
from tests.support.stage import until

QUESTION = "Go on with this story: The keeper of the lighthouse"
TOKENS = 48
CASES = [
    ("completions", {"stop": "no such words"}),
    *(
        (api, options)
        for api in ("chat", "messages", "responses")
        for options in (
            {"tools": True, "effort": "none"},
            {"stop": "no such words", "effort": "none"},
            {"tools": True, "effort": "high"},  # its whole answer is reasoning
        )
    ),
]


class First(Policy):
    def choose(self, request, workers):
        return workers[0]


@pytest.fixture
def thinking_tokenizer(tmp_path):
    """The model's own, with two words that it knows respelled as the marks around reasoning."""
    source, folder = ModelFiles(TokenizerSource(MODEL)).folder, tmp_path / "tokenizer"
    folder.mkdir()
    spec, config = (
        json.loads((source / name).read_text()) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    model = spec["model"]
    for word, mark in (("Plan", "<think>"), ("Final", "</think>")):
        model["vocab"][mark] = model["vocab"].pop(word)
        model["merges"] = [
            each for each in model["merges"] if word not in (*each.split(" "), each.replace(" ", ""))
        ]
        token = added_token(mark) | {"special": False}
        spec["added_tokens"].append({"id": model["vocab"][mark], **token})
        config["added_tokens_decoder"][model["vocab"][mark]] = token
    config["chat_template"] = THINKING_TEMPLATE
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


async def test_every_stream_goes_on_with_the_same_text(stage, tmp_path, thinking_tokenizer):
    parsers = "--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"
    workers = [Worker(args=["--tokenizer", thinking_tokenizer, *parsers]) for _ in range(2)]
    with running(tmp_path, *workers) as (doomed, spare):
        router = await stage.router(doomed, spare, policy=First(), tokenizer=thinking_tokenizer)
        streams = [Asked() for _ in CASES]
        resuming = asyncio.gather(
            *(
                ask(api, router.url, MODEL, QUESTION, TOKENS, into=asked, **options)
                for (api, options), asked in zip(CASES, streams, strict=True)
            )
        )
        await until(lambda: resuming.done() or min(asked.deltas for asked in streams) >= 4, 180)
        unfinished = sum(not asked.ending for asked in streams)
        os.killpg(doomed.process.pid, signal.SIGKILL)
        await resuming
        assert (
            await router.metric("kvrouter_broken_streams_total", outcome="resumed")
            == unfinished
            == len(CASES)
        )
        wholes = await asyncio.gather(
            *(ask(api, spare.url, MODEL, QUESTION, TOKENS, **options) for api, options in CASES)
        )
        assert [asked.answer for asked in streams] == [whole.answer for whole in wholes]
        assert sum(bool(asked.reasoning) for asked in streams) == 3
        await router.stop()
