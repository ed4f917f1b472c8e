"""What one model's requests get in each API, found by trying a conversation with tools on a worker."""

from contextlib import suppress

from kvrouter.doctor.finding import Finding
from kvrouter.fleet.entry import Role
from kvrouter.fleet.monitor import Monitor
from kvrouter.fleet.pages import UNANSWERED, TooLarge
from kvrouter.http.headers import RequestHead
from kvrouter.prompt.reader import PromptReader
from kvrouter.protocols.events import Usage
from kvrouter.protocols.probes import API_NAMES, sample_with_tools
from kvrouter.protocols.prompts import Chat, Completion
from kvrouter.protocols.replies import read_error
from kvrouter.protocols.request import ApiRequest
from kvrouter.protocols.routes import ROUTES
from kvrouter.router import Router
from kvrouter.vllm import resuming
from kvrouter.vllm.rendering.questions import question, read_tokenized
from kvrouter.vllm.routes import TOKENIZE

REQUEST_SECONDS = 120


class FeatureChecks:
    def __init__(self, model: str, monitor: Monitor, router: Router, prompts: PromptReader) -> None:
        self._model = model
        self._monitor = monitor
        self._router = router
        self._prompts = prompts

    async def run(self) -> list[Finding]:
        return [await self._check(path) for path in API_NAMES]

    async def _check(self, path: str) -> Finding:
        subject = f"{self._model} ({self._monitor.ranks[0].worker.cache.kind} cache), {API_NAMES[path]}"
        request = ROUTES[path].read(RequestHead("", path=path), sample_with_tools(self._model, path))
        reply = await self._post(path, request.body.data)
        counted = [event.prompt_tokens for event in request.read_reply(reply) if isinstance(event, Usage)]
        if not counted:
            said = read_error(400, reply).message if b"message" in reply else "it gives no usage"
            return Finding("warn", subject, f"a trial request with tools is not served: {said}")
        prompt = (await self._router.requests.dry_run(path, request.body.data)).prompt
        is_exact = counted == [prompt.exact]
        can_slice = is_exact and self._monitor.ranks[0].worker.report.caches_prefixes
        can_resume = is_exact and await self._can_resume(request, prompt.token_ids(prompt.exact))
        features = {
            "exact hit": can_slice,
            "slice": can_slice,
            "split": self._has_pair(),
            "resume": can_resume,
        }
        row = ", ".join(f"{name}: {'yes' if has else 'no'}" for name, has in features.items())
        if can_slice and can_resume:
            return Finding("ok", subject, row)
        return Finding("warn", subject, row, self._why_not(prompt.exact, counted[0], can_slice))

    def _why_not(self, own_tokens: int, counted: int | None, can_slice: bool) -> str:
        if not own_tokens:
            return f"Its prompts are matched as {self._prompts.status().get(self._model, 'text')}."
        if own_tokens != counted:
            return f"The worker counts {counted} tokens, and the router {own_tokens}. Check --chat-template."
        if not can_slice:
            return "The worker has no prefix cache."
        return "To resume, /tokenize must confirm the tokens, and this route must take token ids."

    def _has_pair(self) -> bool:
        roles = [worker.role for worker in self._router.registry.models[self._model].workers]
        prefillers = roles.count(Role.PREFILL)
        decoders = roles.count(Role.DECODE)
        either = roles.count(Role.ANY)
        return bool(prefillers + either and decoders + either and prefillers + decoders + either > 1)

    async def _can_resume(self, request: ApiRequest, token_ids: list[int]) -> bool:
        source = request.prompt()
        assert isinstance(source, Chat | Completion)
        if isinstance(source, Chat):
            self._prompts.messages_rules(self._model).apply(source)
        if read_tokenized(await self._post(TOKENIZE, question(self._model, source))).ids != token_ids:
            return False
        if isinstance(source, Completion):
            return True
        trial = resuming.token_ids_request(request, token_ids[-1])
        return resuming.took_token_ids(trial, await self._post(request.path, trial.body.data))

    async def _post(self, path: str, body: bytes) -> bytes:
        """The reply's body, whatever its status."""
        reply = bytearray()
        with suppress(*UNANSWERED, TooLarge):
            await self._monitor.pages.post(path, b"", body, reply.extend, REQUEST_SECONDS)
        return bytes(reply)
