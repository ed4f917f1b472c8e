"""What an emulated worker must answer, and what a client read."""

import json
from array import array
from typing import NamedTuple

from kvrouter.blocks import pack
from kvrouter_loadtest.emulator.worker import greedy_answer
from kvrouter_loadtest.workloads.vocabulary import WORDS

_START, _END, _USER, _ASSISTANT = 0, 1, 3, 4


def words(token_ids):
    return "".join(f" {WORDS[token]}" for token in token_ids)


def request_and_answer(token_ids, length, chat=True, **fields):
    """A request for these word ids, its prompt's length, and the text that it must get."""
    body = {"model": "emulated", "max_tokens": length, **fields}
    if fields.get("stream"):
        body["stream_options"] = {"include_usage": True}
    if chat:
        body["messages"] = [{"role": "user", "content": words(token_ids)}]
        token_ids = [_START, _USER, *token_ids, _END, _START, _ASSISTANT]
    else:
        body["prompt"] = token_ids
    return body, len(token_ids), words(array("I", greedy_answer(pack(token_ids), length)))


class Read(NamedTuple):
    text: str
    ids: int  # how many different ones
    finish_reasons: list
    usage: tuple | None
    error: dict | None
    done: bool


def read_reply(data):
    streamed = data.startswith(b"data:")
    parts = [line[6:] for line in data.split(b"\n\n") if line] if streamed else [data, b"[DONE]"]
    done = parts[-1] == b"[DONE]"
    events = [json.loads(part) for part in parts[: -1 if done else None]]
    choices = [choice for event in events for choice in event.get("choices", ())]
    usages = [event["usage"] for event in events if event.get("usage")]
    return Read(
        "".join(
            (c.get("delta") or c.get("message") or {"content": c.get("text")})["content"] for c in choices
        ),
        len({(event["id"], event["object"], event["created"]) for event in events if "id" in event}),
        [choice["finish_reason"] for choice in choices if choice.get("finish_reason")],
        (usages[-1]["prompt_tokens"], usages[-1]["completion_tokens"]) if usages else None,
        events[-1].get("error"),
        done,
    )


def whole(text, prompt_tokens):
    return Read(text, 1, ["length"], (prompt_tokens, len(text.split())), None, True)
