"""Loads the config file again when it changes, or when asked to."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvrouter.config.settings import Settings
from kvrouter.errors import InputError

log = logging.getLogger("kvrouter.config")

POLL_SECONDS = 1.0
RELOADED = (
    *("worker_urls", "prefill", "decode", "workers", "models", "tokenizer", "chat_template"),
    *(
        "slo_ttft_ms",
        "slo_ttft_ms_per_token",
        "slo_tpot_ms",
        "slo_itl_ms",
        "slo_classes",
        "queue_timeout_secs",
    ),
    *("client_keys", "isolate_tenants"),
)


class Reloader:
    def __init__(self, path: Path | None, load: Callable[[], Settings]) -> None:
        """Raises InputError."""
        self._path, self._load = path, load
        self._loaded = self._content()
        self.first = load()
        self._has_keys = bool(self.first.client_keys)

    async def watch(self, apply: Callable[[Settings], None]) -> None:
        """By content, since Kubernetes swaps a link. It must stand still, since an editor may be writing."""
        seen = self._loaded
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before, seen = seen, await asyncio.to_thread(self._content)
            if before == seen != self._loaded:
                self.reload(apply)

    def reload(self, apply: Callable[[Settings], None]) -> None:
        self._loaded = self._content()
        try:
            settings = self._load()
            # A file that was cut short must not open the door.
            if self._has_keys and not settings.client_keys:
                raise InputError("only a restart can remove all client_keys")
        except InputError as error:
            log.error("The config is refused, and the last one stays: %s", error)
            return
        fixed = (key for key in Settings.__struct_fields__ if key not in RELOADED)
        if changed := [key for key in fixed if getattr(settings, key) != getattr(self.first, key)]:
            log.warning("These settings change only with a restart: %s", ", ".join(changed))
        self._has_keys = bool(settings.client_keys)
        apply(settings)
        log.info("The config is reloaded")

    def _content(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes() if self._path else None
        return None
