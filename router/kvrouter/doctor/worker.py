"""The checks of one server."""

import asyncio
import random
import re
import time
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from kvrouter.config.settings import Settings
from kvrouter.doctor.finding import Finding
from kvrouter.fleet.monitor import Monitor
from kvrouter.fleet.rank import Rank
from kvrouter.fleet.registry import base_entry
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.chat import CHAT
from kvrouter.protocols.completions import COMPLETIONS
from kvrouter.router import Router

REQUEST_SECONDS, EVENT_SECONDS = 120, 3
# Twice vLLM's usual step budget.
LONG_PROMPT_TOKENS = 16_384

_CONVERSATION = [
    {"role": role, "content": "Grüße, 世界! 12345\n\n  ok"} for role in ("user", "assistant", "user")
]
_EVENTS_FLAG = (
    """--kv-events-config '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557"}'"""
)


def fresh_tokens(count: int) -> list[int]:
    """In every vocabulary, and in no cache."""
    return random.SystemRandom().choices(range(100, 250), k=count)


class WorkerChecks:
    def __init__(self, monitor: Monitor, router: Router, prompts: PromptReader, settings: Settings) -> None:
        self.url, self.version = monitor.entry.url, "unknown"
        self._monitor, self._router, self._prompts, self._settings = monitor, router, prompts, settings

    async def run(self) -> list[Finding]:
        monitor = self._monitor
        if not monitor.ranks[0].worker.healthy:
            remedy = "Check the URL, --api-key, and that vLLM's --host can be reached from here."
            return [Finding("FAIL", self.url, monitor.problem or "it does not answer", remedy)]
        self._model = base_entry(monitor.ranks[0].worker.models)
        self.version = str((await self._ask("/version")).get("version", self.version))
        findings = [
            Finding("ok", self.url, f"vLLM {self.version} serves {self._model['id']!r}"),
            await self._check_tokens(),
        ]
        findings += [await self._check_events(rank) for rank in monitor.ranks]
        if self._settings.slo_itl_ms and monitor.entry.role != "prefill" and findings[2].verdict == "ok":
            findings.append(await self._check_budget(monitor.ranks[0], self._settings.slo_itl_ms / 1000))
        return findings

    async def _ask(self, path: str, body: object = None, rank: Rank | None = None) -> dict[str, Any]:
        """Empty if it fails."""
        numbering = rank and rank.worker.data_parallel.numbering
        headers = (
            {"x-data-parallel-rank": str(numbering.number(rank.worker.data_parallel.rank))}
            if rank and numbering
            else None
        )
        with suppress(httpx.HTTPError, ValueError, TypeError):
            method = "GET" if body is None else "POST"
            reply = await self._monitor.client.request(
                method, path, json=body, headers=headers, timeout=REQUEST_SECONDS
            )
            return dict(reply.raise_for_status().json())
        return {}

    async def _check_tokens(self) -> Finding:
        request = {"model": self._model["id"], "messages": _CONVERSATION}
        ours = (await self._router.requests.dry_run(CHAT, msgspec.json.encode(request))).prompt
        if not ours.exact:
            why = self._prompts.status().get(self._model["id"], "text")
            return Finding(
                "warn", self.url, f"chats are matched as {why}", "Give --tokenizer and --chat-template."
            )
        if (theirs := (await self._ask("/tokenize", request)).get("tokens")) is None:
            return Finding("warn", self.url, "/tokenize does not answer, so tokens cannot be compared")
        if theirs != ours.token_ids(ours.length):
            remedy = (
                "Give the worker's own --chat-template, --tokenizer and models.NAME.chat_template_kwargs."
            )
            return Finding("FAIL", self.url, "its tokens for a chat are not the router's", remedy)
        return Finding("ok", self.url, "its tokens equal the router's")

    async def _prefill(self, rank: Rank, tokens: int) -> float | None:
        """The seconds that it took, once its events have had time to come. None if it failed."""
        request, began = (
            {"model": self._model["id"], "prompt": fresh_tokens(tokens), "max_tokens": 1},
            time.monotonic(),
        )
        stored = rank.worker.cache.counts["stored"]
        if not await self._ask(COMPLETIONS, request, rank):
            return None
        ended = time.monotonic()
        while rank.worker.cache.counts["stored"] == stored and time.monotonic() < ended + EVENT_SECONDS:
            await asyncio.sleep(0.02)
        return ended - began

    async def _check_events(self, rank: Rank) -> Finding:
        name, cache = rank.worker.name, rank.worker.cache
        if rank.source is None:
            remedy = f"Start vLLM with {_EVENTS_FLAG}; before 0.32, also set workers[].kv_events."
            return Finding("FAIL", name, "it names no source of KV events", remedy)
        stored = cache.counts["stored"]
        if await self._prefill(rank, 2 * cache.state.block_size + 1) is None:
            return Finding("warn", name, "it served no completion, so its events cannot be checked")
        if cache.counts["stored"] > stored:
            return Finding("ok", name, "its KV events arrive")
        endpoints = str(await self._ask("/kv_event_sources"))
        if not rank.worker.report.caches_prefixes:
            remedy = "Start vLLM with --enable-prefix-caching."
        elif re.search(r"'endpoint': 'tcp://(?![^']*(\*|::))", endpoints):
            remedy = (
                "That endpoint connects instead of binding. In --kv-events-config, write it as tcp://*:PORT."
            )
        else:
            remedy = "Open that port to the router, and check that --kv-events-config has it as tcp://*:PORT."
        return Finding("FAIL", name, f"no KV event arrives from {rank.source.endpoint}", remedy)

    async def _check_budget(self, rank: Rank, target: float) -> Finding:
        """A step's new blocks come as one event, so the largest shows the step budget."""
        tokens, name = min(LONG_PROMPT_TOKENS, self._model.get("max_model_len", 2048) - 2), rank.worker.name
        if (seconds := await self._prefill(rank, tokens)) is None:
            return Finding("warn", name, "it served no long prompt, so its steps cannot be timed")
        step = seconds * rank.worker.cache.largest_store / tokens
        text = f"a step of prefill takes {step * 1000:.0f} ms, against an ITL target of {target * 1000:g} ms"
        if step <= target:
            return Finding("ok", name, text)
        budget = 2 ** max(int(0.8 * target * tokens / seconds).bit_length() - 1, 6)
        remedy = f"Start vLLM with --max-num-batched-tokens {budget}. Else prompts must be sliced."
        return Finding("warn", name, text, remedy)
