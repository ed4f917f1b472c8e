"""Turns a client's HTTP request into one that can be scheduled."""

from functools import partial

from xxhash import xxh3_64_intdigest

from kvrouter.api.admission import Permit
from kvrouter.api.isolation import Isolation
from kvrouter.api.keys import Keys
from kvrouter.api.targets import Targets
from kvrouter.dispatch.context import RequestContext
from kvrouter.dispatch.request_ids import server_tag, tag_in
from kvrouter.fleet.models import Model
from kvrouter.fleet.registry import Registry
from kvrouter.fleet.worker import Worker
from kvrouter.http.errors import HttpError
from kvrouter.http.headers import RequestHead
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.errors import BodyError
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.routes import ROUTES
from kvrouter.scheduling.contract import SLO
from kvrouter.scheduling.conversations import MIN_TOKENS
from kvrouter.scheduling.request import QueuedRequest
from kvrouter.turns import off_loop_if_large
from kvrouter.vllm.models import base_card, context_length_of

# Room for the longest hub id; a name is echoed in its 404.
_MAX_NAME = 200
_NO_TARGETS = SLO()


class RequestReader:
    def __init__(
        self, registry: Registry, prompts: PromptReader, targets: Targets, keys: Keys, isolation: Isolation
    ) -> None:
        self._registry = registry
        self._prompts = prompts
        self._targets = targets
        self._keys = keys
        self._isolation = isolation
        self.aliases: dict[str, str] = {}

    async def read(
        self, api: type[ApiRequest], head: RequestHead, data: bytes, permit: Permit
    ) -> RequestContext:
        """Raises HttpError."""
        tenant = permit.key.tenant if permit.key else ""
        try:
            request = await _parsed(api, head, data)
            if tenant:
                await self._isolation.confine(request, tenant)
        except BodyError as error:
            raise _unparsable(error) from None
        queued = await self._queued(request)
        queued.arrival = head.arrival
        queued.journaled = True
        queued.tenant = tenant
        queued.generates = api.generates
        queued.may_wait &= api.has_slo
        if api.has_slo:
            self._targets.assign(queued, head.named, permit)
        if session := head.named.get(b"x-session-id"):
            queued.session = xxh3_64_intdigest(session)
        # The path that was matched, not its spelling: the worker must not read it as another route.
        target = head.path.encode()
        if head.query:
            target += b"?" + head.query
        headers = self._keys.forwarded(head.headers, permit.key)
        return RequestContext(request, queued, target, headers, head.method, tenant)

    async def dry_run(self, path: str, data: bytes) -> QueuedRequest:
        """What scheduling would know of this request. Raises HttpError."""
        if path not in ROUTES:
            raise HttpError(404, "The router forwards no such path.", "path")
        try:
            return await self._queued(await _parsed(ROUTES[path], RequestHead("", path=path), data))
        except BodyError as error:
            raise _unparsable(error) from None

    async def _queued(self, request: ApiRequest) -> QueuedRequest:
        name = request.model
        if request.stored_response is not None and not name:
            model = self._registry.any_model  # the response's worker settles it
        else:
            model = self._find_model(name)
        if name in self.aliases:
            await off_loop_if_large(request.size, partial(request.rename_model, model.name))
        block_size = model.listed_by[0].cache.state.block_size if model.listed_by else 0
        prompt = await self._prompts.read(request, model.base, model.adapter, block_size)
        queued = QueuedRequest(
            model.name,
            prompt,
            0.0,
            _NO_TARGETS,
            request.max_tokens,
            request.streamed,
            request.plain,
            request.session,
            model.base,
        )
        queued.has_history = prompt.length >= MIN_TOKENS and request.has_history
        if request.stored_response is not None:
            queued.needs_stored = True
            queued.excluded = self._workers_without(request.stored_response)
        if prompt.exact and _is_too_long(prompt.exact + (request.max_tokens or 0), model):
            # Its worker will refuse it, or cut it to other tokens. None of it is worth prefilling first.
            queued.plain = False
            # Some renderers lower the limit instead, so only the prompt's own length is sure to be refused.
            queued.may_wait = request.may_truncate or not _is_too_long(prompt.exact, model)
        return queued

    def _workers_without(self, response_id: str) -> tuple[Worker, ...]:
        """An id that names no worker, such as one that was not made through a router, is tried on each."""
        tag = tag_in(response_id)
        others = tuple(worker for worker in self._registry.workers if server_tag(worker) != tag)
        return others if len(others) < len(self._registry.workers) else ()

    def _find_model(self, name: str) -> Model:
        """Raises HttpError."""
        models = self._registry.models
        # vLLM lets a request leave the model out, since it serves only one.
        name = name or self._registry.any_model.base
        if model := models.get(self.aliases.get(name, name)):
            return model
        if not models:
            raise HttpError(503, "No worker is up yet.")
        if not name:
            raise HttpError(400, "Several models are served here, so the request must name one.", "model")
        raise HttpError(404, f"The model `{name[:_MAX_NAME]}` does not exist.", "model")


async def _parsed(api: type[ApiRequest], head: RequestHead, data: bytes) -> ApiRequest:
    """Raises BodyError."""
    return await off_loop_if_large(len(data), partial(api.read, head, data), or_if=lambda: api.slow_to_read)


def _is_too_long(tokens: int, model: Model) -> bool:
    """For every worker of the model."""
    for worker in model.listed_by:
        if tokens <= (context_length_of(base_card(worker.models)) or tokens):
            return False
    return bool(model.listed_by)


def _unparsable(error: BodyError) -> HttpError:
    return HttpError(400, f"The request body cannot be parsed: {error}")
