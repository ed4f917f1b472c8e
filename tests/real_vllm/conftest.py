from pathlib import Path

import pytest

from kvrouter.dispatch import resume
from kvrouter.prompt import reader, remote
from tests.real_vllm.workers import Worker, running

# The token tests send templates with their requests, and read the ids from the /render routes.
ARGS = (
    "--trust-request-chat-template",
    "--enable-scale-out",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
    "--worker-extension-cls",
    "tests.real_vllm.quiet_nixl.Extension",
)
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    # The model runs in the engine's process. A third one would import vLLM again, and spin between steps.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
# The prefiller also stands for a worker that caps its answers, and sends several tokens in an event.
PREFILLER_CAP = 40
CAPPED = ("--override-generation-config", f'{{"max_new_tokens": {PREFILLER_CAP}}}', "--stream-interval", "4")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """One process has the pair and another the oracles, so that each is started once."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(
                pytest.mark.xdist_group("pair" if "vllm_pair" in item.fixturenames else "oracles")
            )


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A worker on a busy CPU can miss these limits, and the router would then do without its tokens."""
    monkeypatch.setattr(reader, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(remote, "DEADLINE_SECONDS", 60)
    monkeypatch.setattr(resume, "LIMIT_SECONDS", 60)


@pytest.fixture(scope="session")
def vllm_pair(tmp_path_factory):
    """A prefiller and a decoder, shared by the whole suite because each takes a minute to start."""
    workers = (
        Worker("kv_producer", ARGS + CAPPED, environment=ENVIRONMENT),
        Worker("kv_consumer", ARGS, environment={**ENVIRONMENT, "VLLM_ENABLE_RESPONSES_API_STORE": "1"}),
    )
    with running(tmp_path_factory.mktemp("vllm"), *workers) as pair:
        yield pair
