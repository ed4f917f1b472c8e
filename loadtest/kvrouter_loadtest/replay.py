"""Sends a workload to an OpenAI endpoint. Sessions start on time however slowly it answers."""

import asyncio
import math
import time
from array import array
from collections.abc import Callable

from kvrouter.prompt.keys import TOKEN_BYTES
from kvrouter_loadtest.client import stream_request
from kvrouter_loadtest.measures import Outcome
from kvrouter_loadtest.vocabulary import to_text
from kvrouter_loadtest.workload import Session, Workload


async def replay(
    workload: Workload,
    url: str,
    model: str,
    on_outcome: Callable[[Outcome], object],
    duration: float = math.inf,
) -> None:
    """Sends the turns that fall due within `duration`, and waits for their answers.

    A chat goes as messages, with the endpoint's own answers. Any other session goes as token ids.
    """
    started = time.monotonic()

    async def run(session: Session) -> None:
        chat = None if session.system_length is None else _Chat(session.system_length)
        path = "/v1/chat/completions" if chat else "/v1/completions"
        due = started + session.start
        for turn in session.turns:
            due += turn.think_seconds
            if due - started >= duration:
                return
            await asyncio.sleep(due - time.monotonic())
            tokens = workload.prompt(turn)
            prompt = {"messages": chat.ask(tokens)} if chat else {"prompt": array("I", tokens).tolist()}
            body = {"model": model, **prompt, "max_tokens": turn.output_length, "ignore_eos": True}
            outcome, answer = await stream_request(url + path, body, due)
            on_outcome(outcome)
            # The session goes on after a failure, or refusing a turn would lighten the load that is offered.
            if chat:
                chat.answered(answer, turn.input_length + turn.output_length)
            due = time.monotonic()

    async with asyncio.TaskGroup() as tasks:
        for session in sorted(workload.sessions, key=lambda session: session.start):
            if session.start < duration:
                await asyncio.sleep(started + session.start - time.monotonic())
                tasks.create_task(run(session))


class _Chat:
    def __init__(self, system_length: int) -> None:
        self._messages: list[dict[str, str]] = []
        self._bytes_said = system_length * TOKEN_BYTES

    def ask(self, prompt: bytes) -> list[dict[str, str]]:
        """The messages so far, then what is new in this prompt."""
        if not self._messages and self._bytes_said:
            self._messages.append({"role": "system", "content": to_text(prompt[: self._bytes_said])})
        self._messages.append({"role": "user", "content": to_text(prompt[self._bytes_said :])})
        return self._messages

    def answered(self, answer: str, tokens_so_far: int) -> None:
        self._messages.append({"role": "assistant", "content": answer})
        self._bytes_said = tokens_so_far * TOKEN_BYTES
