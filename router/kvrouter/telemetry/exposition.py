"""Writes metrics as a page, in the format that the scraper asks for."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector


@dataclass
class _Families(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


async def render(families: Iterable[Metric], accept: str) -> tuple[str, bytes]:
    """Its content type, and the page. `families` are read in a thread, so that no stream waits for them."""
    encode, content_type = choose_encoder(accept)
    return content_type, await asyncio.to_thread(encode, _Families(families))
