"""The routes on which vLLM tells of itself."""

from kvrouter.protocols.body import Body
from kvrouter.protocols.errors import BodyError

HEALTH = "/health"
METRICS = "/metrics"
MODELS = "/v1/models"
EVENT_SOURCES = "/kv_event_sources"
TOKENIZE = "/tokenize"
VERSION = "/version"


def read_version(page: bytes) -> str:
    try:
        return str(Body(page).get("version", "unknown"))
    except BodyError:
        return "unknown"
