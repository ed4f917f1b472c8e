"""Tokenizers from a hub that fails, is away or wants a token, through the real huggingface_hub client."""

import logging
import threading
from pathlib import Path

import pytest
from huggingface_hub import file_download, hf_api

from kvrouter.prompt import loader
from kvrouter.prompt.encoder import load_encoder
from kvrouter.prompt.files import TokenizerSource
from kvrouter.prompt.hub import HubError
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.routes import ROUTES
from tests.prompt.corpus import ASK, WEATHER, chat
from tests.prompt.models import body, spelled, write_model
from tests.support.hub import MODEL, Hub
from tests.support.stage import until

SOURCE = TokenizerSource(MODEL)
TEMPLATE = "chat_template.jinja"
TOOLS_TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def files(tmp_path):
    folder = Path(write_model(tmp_path / "model", chat_template=None))
    others = {TEMPLATE: b"plain", TOOLS_TEMPLATE: b"tools", "config.json": b"{}", "model.safetensors": b"big"}
    return {path.name: path.read_bytes() for path in folder.iterdir()} | others


@pytest.fixture
def hub(files, tmp_path, monkeypatch):
    """For this process, whose library has already read the environment, and for those that it starts."""
    hub = Hub()
    hub.publish(files)
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_TOKEN_PATH": str(tmp_path / "no-token"),
        "HF_HUB_OFFLINE": "",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(f"huggingface_hub.constants.{name.replace('HF_ENDPOINT', 'ENDPOINT')}", value)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    # Older versions of the library keep a copy.
    monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(loader, "MIN_RETRY_SECONDS", 0)
    yield hub
    hub.shutdown()
    hub.server_close()


def attempt(reader, source=SOURCE):
    """The status after one more attempt, if one is due."""
    before = set(threading.enumerate())
    reader.prepare("m", source)
    for thread in set(threading.enumerate()) - before:
        if thread.name == "kvrouter-tokenizer":
            thread.join()
    return reader.status()["m"]


def chats(source=SOURCE):
    """How a chat without tools is rendered, and one with them."""
    encoder = load_encoder(source)
    return [
        spelled(encoder.encode(ROUTES[CHAT](body(chat(ASK, tools=tools))))) for tools in (None, [WEATHER])
    ]


def remove_from_cache(tmp_path, name):
    (path,) = tmp_path.glob(f"cache/*/snapshots/*/{name}")
    path.unlink()


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "tokenizer_config.json", "config.json", TEMPLATE, TOOLS_TEMPLATE]
)
def test_a_file_that_fails_halfway_is_fetched_again_and_nothing_passes_for_whole(hub, name):
    hub.cut_short.add(name)
    reader = PromptReader()
    assert attempt(reader).startswith("text: no tokenizer (the download failed")
    hub.away = True
    assert attempt(PromptReader()).startswith("text: no tokenizer")
    hub.away = False
    hub.cut_short.clear()
    assert attempt(reader) == "exact"
    assert chats() == ["plain", "tools"]
    assert hub.downloads.count(name) == 2
    assert len(hub.downloads) == 6  # the other four once each, and never the weights


def test_a_whole_cache_works_with_the_hub_away_and_is_not_loaded_again_and_again(hub, caplog):
    chats()
    hub.away = True
    assert chats() == ["plain", "tools"]
    reader = PromptReader()
    assert attempt(reader) == "exact"
    first = reader.encoder("m")
    assert attempt(reader) == "exact"
    assert reader.encoder("m") is first
    assert caplog.text.count("The cached one is used") == 1


def test_a_new_commit_that_fails_halfway_does_not_cost_the_whole_one_before_it(hub, files):
    chats()
    hub.publish(files | {TEMPLATE: b"newer"})
    hub.cut_short.add(TEMPLATE)
    assert chats() == ["plain", "tools"]
    hub.away = True
    assert chats() == ["plain", "tools"]
    hub.away = False
    hub.cut_short.clear()
    assert chats() == ["newer", "tools"]
    hub.away = True
    assert chats() == ["newer", "tools"]


def test_a_partial_cache_from_elsewhere_is_marked_and_completed_when_the_hub_returns(hub, tmp_path):
    chats()
    remove_from_cache(tmp_path, TEMPLATE)
    remove_from_cache(tmp_path, TOOLS_TEMPLATE)
    hub.away = True
    reader = PromptReader()
    assert "the cache may lack a file" in attempt(reader)
    hub.away = False
    assert attempt(reader) == "exact"


def test_a_cache_that_is_known_to_lack_a_file_is_not_used(hub, files, tmp_path):
    chats()
    remove_from_cache(tmp_path, TEMPLATE)
    for blob in tmp_path.glob("cache/*/blobs/*"):
        if blob.read_bytes() == files[TEMPLATE]:
            blob.unlink()
    hub.cut_short.add(TEMPLATE)
    with pytest.raises(HubError, match="the download failed"):
        chats()
    remove_from_cache(tmp_path, "tokenizer_config.json")
    hub.away = True
    with pytest.raises(HubError, match="the download failed"):
        chats()


def test_a_revision_is_a_name_or_a_commit_with_the_hub_or_without(hub, files):
    hub.publish(files | {TEMPLATE: b"tagged"}, "v1")
    commit = hub.publish(files | {TEMPLATE: b"pinned"}, "other")
    sources = [TokenizerSource(MODEL, revision=revision) for revision in (None, "v1", commit)]
    for hub.away in (False, True):
        assert [chats(source)[0] for source in sources] == ["plain", "tagged", "pinned"]


def test_a_wrong_revision_is_named_and_main_does_not_stand_in(hub, caplog):
    chats()
    status = attempt(PromptReader(), TokenizerSource(MODEL, revision="v9"))
    for text in (status, caplog.text):
        assert "has no revision v9" in text and "--tokenizer-revision" in text


@pytest.mark.parametrize(
    ("access", "token", "cause"),
    [
        ("gated", "", "is gated"),
        ("gated", "hf_wrong_secret", "is gated"),
        ("scoped", "hf_wrong_secret", "status 403"),
        ("private", "", "is private"),
        ("private", "hf_wrong_secret", "is private"),
        ("private", "hf_right_secret\u200b", "cannot stand in a header"),
        ("private", "hf_right\vsecret", "HF_TOKEN"),
    ],
)
def test_a_closed_model_names_its_remedy_and_never_the_token(hub, monkeypatch, caplog, access, token, cause):
    caplog.set_level(logging.DEBUG, "kvrouter")
    hub.access = access
    monkeypatch.setenv("HF_TOKEN", token)
    reader = PromptReader()
    for text in (attempt(reader), caplog.text):
        assert cause in text and "HF_TOKEN" in text and "secret" not in text
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert attempt(reader) == "exact"
    assert "secret" not in caplog.text


async def test_a_router_shows_the_cause_in_its_status_and_its_log(hub, stage, serve, monkeypatch):
    hub.access = "gated"
    monkeypatch.setenv("HF_TOKEN", "hf_wrong_secret")
    router = await serve([await stage.worker(root=MODEL)], "--log-level", "debug")
    await until(lambda: "is gated; set HF_TOKEN" in router.log)
    status = await router.status()
    assert "is gated; set HF_TOKEN" in status["tokenizers"]["m"]
    assert "wrong_secret" not in f"{status} {router.log}"
