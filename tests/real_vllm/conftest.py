import pytest

from tests.real_vllm.workers import Worker, running

# The token tests send templates with their requests, and read the ids from the /render routes.
ARGS = (
    "--trust-request-chat-template",
    "--enable-scale-out",
    "--enable-auto-tool-choice",
    "--tool-call-parser",
    "hermes",
)
# The prefiller also stands for a worker that caps its answers, and sends several tokens in an event.
PREFILLER_CAP = 40
CAPPED = ("--override-generation-config", f'{{"max_new_tokens": {PREFILLER_CAP}}}', "--stream-interval", "4")


@pytest.fixture(scope="session")
def vllm_pair(tmp_path_factory):
    """A prefiller and a decoder, shared by the whole suite because each takes a minute to start."""
    workers = (
        Worker("kv_producer", ARGS + CAPPED),
        Worker("kv_consumer", ARGS, environment={"VLLM_ENABLE_RESPONSES_API_STORE": "1"}),
    )
    with running(tmp_path_factory.mktemp("vllm"), *workers) as pair:
        yield pair
