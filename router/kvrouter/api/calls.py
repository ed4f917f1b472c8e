"""Turns a client's HTTP request into a call that can be scheduled."""

import asyncio
from urllib.parse import parse_qsl

from xxhash import xxh3_64_intdigest

from kvrouter.api.admission import Permit
from kvrouter.api.errors import ApiError
from kvrouter.api.exchange import Exchange
from kvrouter.api.forms import read_form
from kvrouter.api.isolation import Isolation, check_owner
from kvrouter.api.keys import Keys
from kvrouter.api.sanitize import without_transfer_params
from kvrouter.api.targets import Targets
from kvrouter.blocks import Prompt
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.headers import find
from kvrouter.dispatch.request_ids import server_tag, tag_in
from kvrouter.dispatch.splitting import is_plain_generation, token_limit
from kvrouter.fleet.registry import Model, Registry
from kvrouter.prompt.encoder import RESPONSES, RUNS_NO_MODEL
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.body import Body, BodyError, check_nesting
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.queue import QueuedRequest

COMPLETION_ROUTES = ("/v1/chat/completions", "/v1/completions")
REALTIME = "/v1/realtime"
FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
_NOT_JSON = (REALTIME, *FORM_ROUTES)
# Room for the longest hub id; a name is echoed in its 404.
_MAX_NAME = 200
_NO_TARGETS = SLO()
_SESSION_FIELDS = ("session_id", "prompt_cache_key", "user")


class CallReader:
    def __init__(
        self, registry: Registry, prompts: PromptReader, targets: Targets, keys: Keys, isolation: Isolation
    ) -> None:
        self._registry = registry
        self._prompts = prompts
        self._targets = targets
        self._keys = keys
        self._isolation = isolation
        self.aliases: dict[str, str] = {}

    async def read(self, exchange: Exchange, data: bytes, permit: Permit, response_id: str | None) -> Call:
        """Raises ApiError."""
        path, named = exchange.path, exchange.named
        tenant = permit.key.tenant if permit.key else ""
        if tenant and response_id is not None:
            check_owner(response_id, tenant)
        try:
            if response_id is None and path not in _NOT_JSON:
                check_nesting(data)
                body = without_transfer_params(Body(data))
                if tenant:
                    body = await self._isolation.confine(path, body, tenant)
                call = await self._read_json(path, body)
            else:
                call = await self._read_other(exchange, data, response_id)
        except BodyError as error:
            raise ApiError(400, f"The request body cannot be parsed: {error}") from None
        # The path that was matched, not its spelling: the worker must not read it as another route.
        call.target = path.encode() + b"?" + exchange.query if exchange.query else path.encode()
        call.headers = self._keys.forwarded(exchange.headers, permit.key)
        call.tenant = tenant
        queued = call.queued
        queued.arrival, queued.journaled = exchange.arrival, True
        # What runs no model must not queue behind prefills.
        if path not in RUNS_NO_MODEL and response_id is None and not call.websocket:
            queued.slo = self._targets.slo(named, queued.prompt_tokens, permit)
        if session := named.get(b"x-session-id"):
            queued.session = xxh3_64_intdigest(session)
        elif call.body and not call.body.fields.keys().isdisjoint(_SESSION_FIELDS):
            queued.session = _session(call.body)
        return call

    async def dry_run(self, path: str, data: bytes) -> QueuedRequest:
        """For a dry run. Raises ApiError."""
        try:
            check_nesting(data)
            return (await self._read_json(path, Body(data))).queued
        except BodyError as error:
            raise ApiError(400, f"The request body cannot be parsed: {error}") from None

    async def _read_json(self, path: str, body: Body) -> Call:
        name = body.get("model")
        previous = body.get("previous_response_id") if path == RESPONSES else None
        # A stored response's worker settles the model.
        model = self._registry.any_model if previous is not None and not name else self._model(name)
        if isinstance(name, str) and name in self.aliases:
            body = Body(body.edited({"model": model.name}))
        block_size = model.workers[0].cache.state.block_size if model.workers else 0
        prompt = await self._prompts.read(path, body, model.base, model.adapter, block_size)
        limit, stream = token_limit(path, body), body.get("stream", False)
        max_tokens = limit if type(limit) is int and limit > 0 else None
        plain = is_plain_generation(path, body, limit, stream)
        queued = QueuedRequest(model.name, prompt, 0.0, _NO_TARGETS, max_tokens, stream is True, plain)
        call = Call(queued, b"POST", b"", [], body.data, body, path in COMPLETION_ROUTES)
        if previous is not None:
            self._seek(call, str(previous))
        return call

    async def _read_other(self, exchange: Exchange, data: bytes, response_id: str | None) -> Call:
        queued = QueuedRequest("", Prompt(), 0.0, _NO_TARGETS)
        call = Call(queued, exchange.method, b"", [], b"")
        if response_id is not None:
            self._seek(call, response_id)
        elif exchange.path == REALTIME:
            name = dict(parse_qsl(exchange.query.decode(errors="replace"))).get("model")
            call.websocket, queued.streamed, queued.model = True, True, self._model(name).name
        else:
            kind = find(exchange.headers, b"content-type")
            name, call.data = await asyncio.to_thread(read_form, kind, data, self.aliases)
            queued.model = self._model(name).name
        return call

    def _seek(self, call: Call, response_id: str) -> None:
        """An id that names no worker, such as one that was not made through a router, is tried on each."""
        call.seeks = True
        tag = tag_in(response_id)
        others = tuple(worker for worker in self._registry.workers if server_tag(worker) != tag)
        if len(others) < len(self._registry.workers):
            call.queued.excluded = others

    def _model(self, name: object) -> Model:
        """Raises ApiError."""
        if not self._registry.models:
            raise ApiError(503, "No worker is up yet.")
        if not name or not isinstance(name, str):
            # vLLM lets a request leave the model out, since it serves only one.
            name = self._registry.any_model.base
            if not name:
                raise ApiError(400, "Several models are served here, so the request must name one.", "model")
        if (model := self._registry.models.get(self.aliases.get(name, name))) is not None:
            return model
        raise ApiError(404, f"The model `{name[:_MAX_NAME]}` does not exist.", "model")


def _session(body: Body) -> int | None:
    return next((xxh3_64_intdigest(body.fields[name]) for name in _SESSION_FIELDS if body.get(name)), None)
