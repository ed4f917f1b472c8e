"""A slow render leaves the event loop, and gives its thread back."""

import asyncio
import json
import threading
from math import inf

import pytest

from kvrouter.prompt import deadline
from kvrouter.prompt import reader as reader_module
from kvrouter.prompt.encoder import Encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.reader import PromptReader
from kvrouter.prompt.template import MAX_VALUES_AT_ONCE, Template
from kvrouter.protocols.chat import ChatRequest
from tests.prompt.models import body


def chat(count):
    return ChatRequest(body({"messages": [{"role": "user", "content": "a"}] * count}))


@pytest.fixture
async def reader(encoder):
    reader = PromptReader(lambda source: encoder)
    reader.prepare("m", TokenizerSource("unused"))
    yield reader
    reader.close()


@pytest.fixture
def encodings(monkeypatch):
    """For each, whether it ran on the event loop and whether it ran to its end."""
    seen = []
    encode = Encoder.encode

    def recorded(self, request):
        record = [threading.current_thread() is threading.main_thread(), False]
        seen.append(record)
        prompt = encode(self, request)
        record[1] = True
        return prompt

    monkeypatch.setattr(Encoder, "encode", recorded)
    return seen


def test_a_render_stops_in_the_round_in_which_its_deadline_passes(monkeypatch):
    rounds = []
    monkeypatch.setattr(deadline, "monotonic", lambda: len(rounds))
    template = Template("{% for a in range(9) %}{% for b in range(9) %}{{ note(b) }}{% endfor %}{% endfor %}")
    assert deadline.run_until(3, lambda: template.render({"note": rounds.append})) is None
    assert rounds == [0, 1, 2, 3]


def test_many_values_are_written_as_the_same_json_and_under_the_deadline():
    template = Template("{{ value | tojson }}")
    value = {"enum": [0.5, "é", None] * MAX_VALUES_AT_ONCE}
    assert template.render({"value": value}) == json.dumps(value, ensure_ascii=False)
    assert deadline.run_until(-inf, lambda: template.render({"value": value})) is None


async def test_a_slow_render_of_a_small_body_moves_to_a_thread(reader, encodings, monkeypatch):
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(reader_module, "INLINE_SECONDS", 60)
    quick = await reader.read(chat(3), "m", "")
    monkeypatch.setattr(reader_module, "INLINE_SECONDS", -1)
    slow = await reader.read(chat(3), "m", "")
    assert encodings == [[True, True], [True, False], [False, True]]
    assert slow.exact
    assert slow.tokens == quick.tokens


async def test_a_thread_gives_up_and_the_text_is_not_read_on_the_loop(reader, encodings, monkeypatch):
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(deadline, "monotonic", lambda: 1e18)
    prompt = await asyncio.wait_for(reader.read(chat(3000), "m", ""), 30)
    assert encodings == [[False, False], [False, True]]
    assert prompt.tokens
    assert not prompt.exact
