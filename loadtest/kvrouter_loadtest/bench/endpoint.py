"""What an endpoint serves and accepts, found out before any load is sent."""

import re
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

import httpx
import msgspec
from msgspec import Struct

from kvrouter.errors import InputError
from kvrouter_loadtest.bench.api_key import key_advice, printable
from kvrouter_loadtest.bench.client import tls_context
from kvrouter_loadtest.bench.replay import Dialect, PromptFormat, probe
from kvrouter_loadtest.reports.measures import Outcome

CONNECT_SECONDS = 5
PROBE_SECONDS = 20
# The difference of two prompts' lengths leaves the chat template out.
_SHORT_PROBE = 16
_LONG_PROBE = 272
# These say that the endpoint is busy, not that the request is wrong.
_BUSY = ("HTTP 429", "HTTP 502", "HTTP 503", "HTTP 504", "TimeoutError")
_FALLBACKS: dict[PromptFormat, tuple[PromptFormat, ...]] = {"ids": ("text", "chat"), "chat": ("text",)}


class _Model(Struct):
    id: str
    max_model_len: int | None = None


class _Models(Struct):
    data: list[_Model]


@dataclass(frozen=True, slots=True)
class Endpoint:
    url: str
    model: str
    max_model_len: int | None
    dialect: Dialect
    warnings: tuple[str, ...]


def base_url(text: str) -> str:
    """Without /v1, or the route after it."""
    if "://" not in text:
        text = f"http://{text}"
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not re.fullmatch(r"[!-~]+", text):
        raise InputError("the URL must look like http://HOST:PORT or https://HOST/v1")
    if parts.username or parts.password or parts.query:
        raise InputError("the URL cannot have a user, a password or a query; give a key with --api-key")
    path = re.sub(r"/v1(/completions|/chat/completions|/models)?$", "", parts.path.rstrip("/"))
    return f"{parts.scheme}://{parts.netloc}{path}"


async def examine(url: str, model: str | None, dialect: Dialect, usual: PromptFormat) -> Endpoint:
    """`usual`, the workload's own format, is tried first if `dialect` names none. Raises InputError."""
    listed = {each.id: each.max_model_len for each in await _list_models(url, dialect.api_key)}
    model = model or next(iter(listed), None)
    if not model:
        raise InputError(f"{url}/v1/models lists no model; check the URL, or name one with --model")
    if dialect.prompt_format:
        formats = [dialect.prompt_format]
    else:
        formats = [usual, *_FALLBACKS[usual]]
    dialect = replace(dialect, prompt_format=formats[0])
    outcome, reason = await _probe(url, model, dialect, _SHORT_PROBE)
    warnings = []
    # A gateway may serve names that it does not list.
    if not outcome.served and listed and model not in listed:
        raise InputError(f"{url} has no model {model!r}; it has {', '.join(map(repr, list(listed)[:20]))}")
    if outcome.error == "HTTP 401" and not dialect.api_key:
        raise InputError(f"{url} answered HTTP 401: {key_advice(None)}")
    if outcome.error in _BUSY:
        warnings.append(f"A trial request failed before any load was sent: {reason}")
    elif not outcome.served:
        accepted = await _first_accepted(url, model, dialect, formats)
        if not accepted:
            raise InputError(f"{url} did not answer a trial request: {reason}")
        dialect, outcome = accepted
        if dialect.prompt_format != formats[0]:
            warnings.append(
                f"The endpoint refuses prompts as {formats[0]}, so they go as {dialect.prompt_format}."
            )
        if not dialect.ignore_eos:
            warnings.append("The endpoint refuses ignore_eos, so answers may end before their length.")
    if outcome.served and not outcome.prompt_tokens:
        warnings.append("The endpoint reports no usage, so a chunk counts as a token, and hits are unknown.")
    elif outcome.served and dialect.prompt_format != "ids":
        longer, _ = await _probe(url, model, dialect, _LONG_PROBE)
        ratio = (longer.prompt_tokens - outcome.prompt_tokens) / (_LONG_PROBE - _SHORT_PROBE)
        dialect = replace(dialect, tokens_per_word=max(ratio, 1.0))
    return Endpoint(url, model, listed.get(model), dialect, tuple(warnings))


async def get_page(url: str, path: str, api_key: str | None, timeout: float) -> httpx.Response:
    """With any status. Raises InputError if there is no answer."""
    headers = {}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    verify = url.startswith("https") and tls_context()
    try:
        async with httpx.AsyncClient(trust_env=False, verify=verify, timeout=timeout) as http:
            return await http.get(url + path, headers=headers)
    except httpx.TimeoutException:
        raise InputError(f"cannot reach {url}: no answer within {timeout} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise InputError(f"cannot reach {url}: {str(error) or type(error).__name__}") from None


async def _list_models(url: str, api_key: str | None) -> list[_Model]:
    reply = await get_page(url, "/v1/models", api_key, CONNECT_SECONDS)
    if reply.status_code == 401:
        raise InputError(f"{url} answered HTTP 401: {key_advice(api_key)}")
    if reply.is_redirect:
        raise InputError(
            f"{url} answered HTTP {reply.status_code}, a redirect: give the URL that it leads to"
        )
    try:
        return msgspec.json.decode(reply.content, type=_Models).data
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []


async def _first_accepted(
    url: str, model: str, refused: Dialect, formats: list[PromptFormat]
) -> tuple[Dialect, Outcome] | None:
    for prompt_format in formats:
        for ignore_eos in (True, False):
            dialect = replace(refused, prompt_format=prompt_format, ignore_eos=ignore_eos)
            if dialect == refused:
                continue
            outcome, _ = await _probe(url, model, dialect, _SHORT_PROBE)
            if outcome.served:
                return dialect, outcome
    return None


async def _probe(url: str, model: str, dialect: Dialect, words: int) -> tuple[Outcome, str]:
    """The outcome, and a printable reason if it failed."""
    outcome, text = await probe(url, model, replace(dialect, timeout=PROBE_SECONDS), words)
    return outcome, f"{outcome.error} {printable(text, dialect.api_key)}".strip()
