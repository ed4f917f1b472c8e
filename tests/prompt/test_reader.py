import asyncio
import subprocess
import sys
import threading

import pytest

from kvrouter.blocks import Prompt
from kvrouter.prompt import loader
from kvrouter.prompt import reader as reader_module
from kvrouter.prompt.encoder import Encoder, load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.reader import MAX_QUEUED, THREADS, PromptReader
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.protocols.routes import ROUTES
from tests.prompt.models import body, spelled, write_model
from tests.support.processes import RouterProcess
from tests.support.stage import ids, until

SOURCE = TokenizerSource("anywhere")
SHORT = body({"prompt": "Hello there", "cache_salt": "pepper"})
LONG = body({"prompt": "word " * 30_000, "cache_salt": "pepper"})


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


async def loaded(load=load_encoder, source=SOURCE):
    reader = PromptReader(load)
    reader.prepare("m", source)
    while reader.loading:
        await asyncio.sleep(0.001)
    return reader


class Stalling(Encoder):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.stalls = gate, []

    def encode(self, request):
        if request.body is LONG:
            self.stalls.append(request)
            self.gate.wait()
        return Prompt(b"\1\0\0\0", exact=1)


async def test_a_short_prompt_is_read_without_yielding_and_a_long_one_in_a_thread(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "INLINE_SECONDS", 60)
    reader = await loaded(source=TokenizerSource(write_model(tmp_path)))
    with pytest.raises(StopIteration) as finished:
        reader.read(ROUTES[COMPLETIONS](SHORT), "m", "lora").send(None)
    short, long = finished.value.value, await reader.read(ROUTES[COMPLETIONS](LONG), "m", "lora")
    assert (spelled(short), short.adapter, short.salt) == ("<s>Hello there", "lora", "pepper")
    assert (long.exact, long.adapter, long.salt) == (150_001, "lora", "pepper")
    assert reader.status() == {"m": "exact"}
    reader.close()


async def test_a_stalled_tokenizer_holds_up_nothing_else(gate, monkeypatch, caplog):
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 0.2)
    reader = await loaded(lambda source: Stalling(gate))
    stalled = asyncio.create_task(reader.read(ROUTES[COMPLETIONS](LONG), "m", ""))
    await asyncio.sleep(0)
    assert (await reader.read(ROUTES[COMPLETIONS](SHORT), "m", "")).exact == 1
    assert not stalled.done()
    prompt = await stalled
    assert (prompt.exact, prompt.tokens[:9], prompt.salt) == (0, b"word word", "pepper")
    assert "too slow" in caplog.text


async def test_a_backlog_is_bounded_and_abandoned_work_is_skipped(gate, monkeypatch):
    monkeypatch.setattr(reader_module, "DEADLINE_SECONDS", 60)
    encoder = Stalling(gate)
    reader = await loaded(lambda source: encoder)

    def start(count):
        return [asyncio.create_task(reader.read(ROUTES[COMPLETIONS](LONG), "m", "")) for _ in range(count)]

    running = start(THREADS)
    while len(encoder.stalls) < THREADS:
        await asyncio.sleep(0.001)
    queued = start(MAX_QUEUED)
    await asyncio.sleep(0)
    assert (await reader.read(ROUTES[COMPLETIONS](LONG), "m", "")).exact == 0
    for task in queued[:-1]:
        task.cancel()
    await asyncio.wait(queued[:-1])
    gate.set()
    assert all(prompt.exact for prompt in await asyncio.gather(*running, queued[-1]))
    assert len(encoder.stalls) == THREADS + 1
    # The abandoned jobs have given their places back.
    assert all(prompt.exact for prompt in await asyncio.gather(*start(MAX_QUEUED)))


async def test_only_text_waits_for_the_first_load(gate, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "FIRST_LOAD_SECONDS", 60)
    reader = PromptReader(lambda source: gate.wait() and load_encoder(source))
    reader.prepare("m", TokenizerSource(write_model(tmp_path)))
    waiting = asyncio.create_task(reader.read(ROUTES[COMPLETIONS](SHORT), "m", ""))
    await asyncio.sleep(0)
    assert (await reader.read(ROUTES[COMPLETIONS](body({"prompt": [1, 2]})), "m", "")).exact == 2
    assert reader.loading and reader.status() == {"m": "loading"}
    gate.set()
    assert spelled(await waiting) == "<s>Hello there"


async def test_a_load_that_drags_on_is_not_waited_for(gate, monkeypatch):
    monkeypatch.setattr(loader, "FIRST_LOAD_SECONDS", 0.02)
    reader = PromptReader(lambda source: gate.wait() and Encoder())
    reader.prepare("m", SOURCE)
    assert (await reader.read(ROUTES[COMPLETIONS](SHORT), "m", "")).tokens == b"Hello th"
    assert reader.loading


async def test_a_failed_load_is_logged_once_and_retried_with_back_off(monkeypatch, caplog):
    now, attempts = 0, []
    monkeypatch.setattr(loader, "monotonic", lambda: now)

    def load(source):
        attempts.append(now)
        if len(attempts) < 4:
            raise OSError("the hub is down")
        return Encoder()

    reader = await loaded(load)
    assert reader.status()["m"].startswith("text: no tokenizer (OSError: the hub is down;")
    for now in range(60):  # noqa: B007
        reader.prepare("m", SOURCE)
        for thread in threading.enumerate():
            if thread.name == "kvrouter-tokenizer":
                thread.join()
    assert attempts == [0, 5, 15, 35]
    assert reader.status() == {"m": "exact"}
    (record,) = [each for each in caplog.records if each.levelname == "WARNING"]
    assert "the hub is down" in record.message and "--tokenizer" in record.message


async def test_equal_sources_share_a_load_and_models_long_gone_are_forgotten(monkeypatch):
    loads = []
    reader = await loaded(lambda source: loads.append(source) or Encoder())
    reader.prepare("twin", TokenizerSource("anywhere"))
    assert (loads, reader.status()) == ([SOURCE], {"m": "exact", "twin": "exact"})
    monkeypatch.setattr(reader_module, "FORGET_SECONDS", 0)
    reader.prepare("new", SOURCE)
    assert list(reader.status()) == ["new"]


async def test_an_unprepared_model_is_matched_as_text():
    prompt = await PromptReader().read(ROUTES[CHAT](body({"messages": [{"role": "user"}]})), "other", "")
    assert prompt == Prompt(b"user")


def test_importing_the_reader_loads_no_heavy_library():
    script = "import sys, kvrouter.prompt.reader; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "kvrouter.prompt.reader" in modules
    assert not {"jinja2", "tokenizers", "huggingface_hub"} & set(modules)


STUCK_ROUTER = """
import sys, threading
from kvrouter import cli
from kvrouter.prompt import files, reader

def hang(*args):
    threading.Event().wait()

files.ModelFiles.__init__ = hang
reader.run_until = hang
reader.DEADLINE_SECONDS = 0.01
sys.exit(cli.main())
"""


async def test_a_stuck_load_and_a_stuck_tokenizer_do_not_hold_up_exit(stage, tmp_path):
    router = RouterProcess(stage.stack, tmp_path, [await stage.worker()])
    await router.start([sys.executable, "-c", STUCK_ROUTER])
    assert (await router.complete(ids(5000))).status_code == 200
    assert "tokenizing is too slow" in router.log
    router.process.terminate()
    await until(lambda: router.process.returncode is not None)
    assert router.process.returncode == 0
