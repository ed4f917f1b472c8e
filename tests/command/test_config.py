"""Flags, environment and file."""

from pathlib import Path

import pytest

from kvrouter.config.load import load_settings
from kvrouter.errors import InputError
from tests.prompt.models import write_model
from tests.support.scripted import stored
from tests.support.stage import CHAT, chat, until

EXAMPLES = Path(__file__).parents[2] / "config"
FLEET = "worker_urls: [http://a:1]\n"


@pytest.fixture
def load(tmp_path):
    def load(text=FLEET, environment=None, **flags):
        path = tmp_path / "kvrouter.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(flags, environment or {}, path)

    return load


def fleet(settings):
    return [(worker.url, worker.role) for worker in settings.workers]


def test_flags_beat_the_environment_which_beats_the_file(load):
    environment = {"KVROUTER_PORT": "2", "KVROUTER_SLO_TTFT_MS": "2", "KVROUTER_HOST": ""}
    settings = load(FLEET + "port: 1\nslo_ttft_ms: 1\nhost: h", environment, port="3")
    assert (settings.port, settings.slo_ttft_ms, settings.host, settings.prometheus_host) == (
        3,
        2,
        "h",
        "127.0.0.1",
    )


def test_a_stronger_fleet_replaces_the_files_but_keeps_its_event_sources(load):
    text = "workers:\n- {url: 'http://a:1', kv_events: {endpoint: 'tcp://a:5557'}}\n- url: http://b:1"
    settings = load(text, {"KVROUTER_WORKER_URLS": "http://a:1/, HTTP://C:1/v1 http://a:1"})
    assert fleet(settings) == [("http://a:1", "colocated"), ("http://c:1", "colocated")]
    assert settings.workers[0].kv_events.endpoint == "tcp://a:5557"


def test_the_variable_of_a_kubernetes_service_is_not_a_port(load):
    assert load(environment={"KVROUTER_PORT": "tcp://service:80"}).port == 30000


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, encoding):
    messy = (
        "\r\n# fleet\r\nWorker-URLs: http://a:1\r\n\r\nLog_Level: DEBUG\r\nredis_url:\r\napi_key: 12345\r\n"
    )
    assert load(messy.encode(encoding)) == load(FLEET + "log_level: debug\napi_key: '12345'")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("redis_ulr: x", "unknown key 'redis_ulr'; did you mean 'redis_url'"),
        ("workers: [{url: x, rol: prefill}]", "did you mean 'workers.role'"),
        ("models: {m: {tokeniser: x}}", "did you mean 'models.m.tokenizer'"),
        (FLEET + "port: many", "port: Expected `int`"),
        (FLEET + "port: 1\nport: 2", "line 3: 'port' is given twice"),
        (FLEET + "slo_ttft_ms: 0", "slo_ttft_ms: Expected `float` > 0"),
        (FLEET + "log_level: loud", "unsupported value 'loud'"),
        (FLEET + "chat_template: /no/such.jinja", "cannot read the chat template /no/such.jinja"),
        (FLEET + "redis_url: localhost:6379", "not a Redis URL"),
        (FLEET + "redis_url: redis://:secret@h:port", "not a Redis URL"),
        (FLEET + "vllm_pd_disaggregation: true", "needs at least one --prefill"),
        (FLEET + "decode: [http://a:1]", "two roles"),
        ("prefill: [http://a:1]", "needs at least one --decode"),
        ("worker_urls: [a:8000]", "'a:8000' is not a worker URL"),
        ("worker_urls: ['http://a:port']", "not a worker URL"),
        ("worker_urls: ['http://u:secret@a']", "cannot hold credentials"),
        ("workers: [{url: 'http://a', kv_events: {endpoint: 'a:1'}}]", "not an event endpoint"),
        ("api_key: 'secret", "line 1"),
        ("- a", "must hold `key: value` lines"),
        (b"\xff\x00\xfe", "is not text"),
        ("", "no workers"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, text, message):
    with pytest.raises(InputError, match=message) as error:
        load(text)
    assert "secret" not in str(error.value)


def test_a_bad_variable_is_named(load):
    with pytest.raises(InputError, match="KVROUTER_PORT"):
        load(environment={"KVROUTER_PORT": "99999"})


def test_the_examples_load():
    sizes = {path.name: len(load_settings({}, {}, path).workers) for path in EXAMPLES.glob("*.yaml")}
    assert sizes == {
        "tenants.yaml": 2,
        "colocated.yaml": 2,
        "disaggregated.yaml": 3,
        "many-models.yaml": 2,
        "slo-classes.yaml": 3,
    }


async def test_a_models_own_tokenizer_template_and_kwargs_are_used(stage, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ greeting }}{{ messages[0].content }}")
    config = tmp_path / "kvrouter.yaml"
    config.write_text(
        f"tokenizer: /not/this\nmodels:\n  alias:\n    tokenizer: {write_model(tmp_path / 'model')}\n"
        f"    chat_template: {template}\n    chat_template_kwargs: {{greeting: Hello}}"
    )
    cold, warm = await stage.workers(2, models=["m", "alias"], events={})
    router = await stage.router(cold, warm, config=config)
    await warm.publisher.publish(stored(list(b"Hello" + b"x" * 500)))
    await until(lambda: router.workers[1].cache.state.exact)
    await router.post(CHAT, json=chat("x" * 500, model="alias"))
    assert await router.metric("kvrouter_worker_predicted_cached_tokens_total", worker=warm.url) == 496
