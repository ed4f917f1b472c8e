"""Turns a client's HTTP request into a call that can be scheduled."""

import asyncio
from urllib.parse import parse_qsl

import msgspec
from xxhash import xxh3_64_intdigest

from kvrouter.api.admission import Admission, Key, Visit
from kvrouter.api.errors import ApiError
from kvrouter.api.exchange import Exchange
from kvrouter.api.forms import read_form
from kvrouter.api.sanitize import without_transfer_params
from kvrouter.api.targets import Targets
from kvrouter.dispatch.call import Call
from kvrouter.dispatch.headers import find
from kvrouter.dispatch.splitting import is_plain_generation
from kvrouter.fleet.registry import Model, Registry
from kvrouter.fleet.upstream import Headers
from kvrouter.prompt.body import REMOVE, Body, BodyError, check_nesting
from kvrouter.prompt.encoder import COMPLETIONS, RESPONSES, RUNS_NO_MODEL
from kvrouter.prompt.keys import Prompt
from kvrouter.prompt.reader import PromptReader
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.queue import Ticket

COMPLETION_ROUTES = ("/v1/chat/completions", "/v1/completions")
REALTIME = "/v1/realtime"
FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
_UNSALTED_ROUTES = ("/cohere/v2/chat", "/v2/embed")
# Room for the longest hub id; a name is echoed in its 404.
_MAX_NAME = 200
_NO_TARGETS = SLO()
_SESSION_FIELDS = ("session_id", "prompt_cache_key", "user")


class CallReader:
    def __init__(
        self, registry: Registry, prompts: PromptReader, targets: Targets, admission: Admission
    ) -> None:
        self._registry, self._prompts, self._targets, self._admission = registry, prompts, targets, admission
        self.aliases: dict[str, str] = {}

    async def read(self, exchange: Exchange, data: bytes, visit: Visit, response_id: str | None) -> Call:
        """Raises ApiError."""
        path, headers, query = exchange.path, exchange.headers, exchange.query
        # The path that was matched, not its spelling: the worker must not read it as another route.
        target = path.encode() + b"?" + query if query else path.encode()
        ticket = Ticket("", Prompt(), exchange.arrival, _NO_TARGETS, journaled=True)
        forwarded = self._admission.forwarded(headers) if visit.key else headers
        call = Call(ticket, exchange.method, target, forwarded, data)
        try:
            if response_id is not None:
                self._seek(call, response_id)
                call.data = b""
            elif path == REALTIME:
                name = dict(parse_qsl(query.decode(errors="replace"))).get("model")
                call.websocket, ticket.streamed, ticket.model = True, True, self._model(name).name
            elif path in FORM_ROUTES:
                name, call.data = await asyncio.to_thread(
                    read_form, find(headers, b"content-type"), data, self.aliases
                )
                ticket.model = self._model(name).name
            else:
                check_nesting(data)
                body = without_transfer_params(Body(data))
                await self._read_json(
                    call, path, self._confined(path, body, visit.key) if visit.key else body
                )
        except BodyError as error:
            raise ApiError(400, f"The request body cannot be parsed: {error}") from None
        # What runs no model must not queue behind prefills.
        if path not in RUNS_NO_MODEL and response_id is None and not call.websocket:
            ticket.slo = self._targets.slo(headers, ticket.prompt_tokens, visit)
        ticket.session = _session(headers, call.body)
        return call

    async def imagine(self, path: str, data: bytes) -> Ticket:
        """For a dry run. Raises ApiError."""
        call = Call(Ticket("", Prompt(), 0.0, _NO_TARGETS), b"POST", b"", [], data)
        try:
            check_nesting(data)
            await self._read_json(call, path, Body(data))
        except BodyError as error:
            raise ApiError(400, f"The request body cannot be parsed: {error}") from None
        return call.ticket

    def _confined(self, path: str, body: Body, key: Key) -> Body:
        """Without a priority above the usual at the worker, and in its tenant's part of the cache."""
        changes: dict[str, object] = {}
        if "priority" in body.fields and not bytes(body.fields["priority"]).isdigit():
            changes["priority"] = REMOVE
        if salt := self._admission.cache_salt(key, msgspec.json.encode(body.get("cache_salt"))):
            if path in _UNSALTED_ROUTES:
                raise ApiError(403, "This route takes no cache_salt, so it cannot keep tenants apart.")
            changes["cache_salt"] = salt
        return Body(body.edited(changes)) if changes else body

    async def _read_json(self, call: Call, path: str, body: Body) -> None:
        ticket, model = call.ticket, self._model(body.get("model"))
        if self.aliases and model.name and body.get("model") != model.name:
            body = Body(body.edited({"model": model.name}))
        call.body, call.data = body, body.data
        ticket.model = model.name
        block_size = model.workers[0].cache.state.block_size if model.workers else 0
        ticket.prompt = await self._prompts.read(path, body, model.base, model.adapter, block_size)
        ticket.streamed = body.get("stream") is True
        limit = body.get("max_completion_tokens") if path != COMPLETIONS else None
        limit = limit or body.get("max_tokens") or body.get("max_output_tokens")
        ticket.max_tokens = limit if type(limit) is int and limit > 0 else None
        call.ends_with_done, ticket.plain = path in COMPLETION_ROUTES, is_plain_generation(path, body)
        if path == RESPONSES and (previous := body.get("previous_response_id")) is not None:
            self._seek(call, str(previous))

    def _seek(self, call: Call, response_id: str) -> None:
        """An id that names no worker was not made through a router, and is tried on each."""
        call.seeks, tag, workers = (
            True,
            response_id.rpartition("_")[2][:8].encode(errors="replace"),
            self._registry.workers,
        )
        if any(worker.tag == tag for worker in workers):
            call.ticket.excluded = tuple(worker for worker in workers if worker.tag != tag)

    def _model(self, name: object) -> Model:
        """vLLM lets a request leave the model out."""
        if not name or not isinstance(name, str):
            return self._registry.any_model
        if (model := self._registry.models.get(self.aliases.get(name, name))) is not None:
            return model
        if not self._registry.models:
            raise ApiError(503, "No worker is up yet.")
        raise ApiError(404, f"The model `{name[:_MAX_NAME]}` does not exist.", "model")


def _session(headers: Headers, body: Body | None) -> int | None:
    name = find(headers, b"x-session-id")
    for field in _SESSION_FIELDS if body and not name else ():
        if body and field in body.fields and body.get(field):
            return xxh3_64_intdigest(body.fields[field])
    return xxh3_64_intdigest(name) if name else None
