"""The log's two forms."""

import logging
from datetime import UTC, datetime

import msgspec
from msgspec import structs


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {"level": record.levelname.lower(), "message": record.getMessage()}
        if request := getattr(record, "record", None):
            line |= structs.asdict(request)
            del line["candidates"]
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        line["time"] = datetime.fromtimestamp(record.created, UTC)
        return msgspec.json.encode(line).decode()


def set_up_logging(level_name: str, form: str) -> None:
    """Libraries say nothing below a warning."""
    level = logging.getLevelNamesMapping()[level_name.upper()]
    handler = logging.StreamHandler()
    if form == "json":
        handler.setFormatter(_JsonLines())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, level))
    logging.getLogger("kvrouter").setLevel(level)
    logging.getLogger("kvrouter.requests").setLevel(level)
