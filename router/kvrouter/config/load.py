"""Builds the settings from flags, the environment and a file, in that order of strength."""

import re
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import structs

from kvrouter.config.file import read_file
from kvrouter.config.settings import Settings
from kvrouter.errors import InputError
from kvrouter.fleet.entry import Entry, Role
from kvrouter.index.redis_url import read_redis_url

_FLEET_KEYS = {"worker_urls": Role.COLOCATED, "prefill": Role.PREFILL, "decode": Role.DECODE}
DNS_SCHEME = "dns+http"
_SELECTORS = ("selector", "prefill_selector", "decode_selector")
_FILE_ONLY = ("workers", "models", "slo_classes", "client_keys")
_CASELESS = ("log_level", "log_format")


def load_settings(flags: Mapping[str, Any], environment: Mapping[str, str], path: Path | None) -> Settings:
    """`workers` in the result is the whole fleet, and chat templates are text. Raises InputError."""
    values = read_file(path) if path else {}
    listed = _convert(values, f"{path}: ").workers
    for layer, spell in ((_from_environment(environment), _variable), (flags, _flag)):
        for key, value in layer.items():
            _convert({key: value}, "", spell(key))
        if not _FLEET_KEYS.keys().isdisjoint(layer):
            # A stronger layer's fleet replaces a weaker one's, rather than joining it.
            values = {key: value for key, value in values.items() if key not in (*_FLEET_KEYS, "workers")}
        if "models" in values:
            overridden = {key: None for key in ("tokenizer", "chat_template") if key in layer}
            values["models"] = {name: model | overridden for name, model in values["models"].items()}
        values |= layer
    settings = _convert(values, "")
    settings.workers = _fleet(settings, listed)
    settings.chat_template = _template_text(settings.chat_template)
    for model in settings.models.values():
        model.chat_template = _template_text(model.chat_template)
    _check(settings)
    return settings


def _variable(key: str) -> str:
    return f"KVROUTER_{key.upper()}"


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _from_environment(environment: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key in Settings.__struct_fields__:
        text = environment.get(_variable(key), "").strip()
        # Kubernetes sets KVROUTER_PORT=tcp://... in every pod beside a Service of that name.
        if text and key not in _FILE_ONLY and not (key.endswith("port") and text.startswith("tcp://")):
            values[key] = (
                text.replace(",", " ").split()
                if key in (*_FLEET_KEYS, *_SELECTORS, "policy_options")
                else text
            )
    return values


def _convert(values: Mapping[str, Any], prefix: str, name: str | None = None) -> Settings:
    values = {k: v.lower() if k in _CASELESS and isinstance(v, str) else v for k, v in values.items()}
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at ")
        problem = problem.replace("Invalid enum value", "unsupported value")
        raise InputError(f"{prefix}{name or where.strip('`$.')}: {problem}") from None


def _fleet(settings: Settings, listed: list[Entry]) -> list[Entry]:
    """A worker that a flag names keeps all that the file says of it but its role."""
    described = {worker_url(entry.url): entry for entry in listed}
    named = list(settings.workers)
    for key, role in _FLEET_KEYS.items():
        words = getattr(settings, key)
        for word, following in zip(words, [*words[1:], ""], strict=False):
            # As in vllm-router, a bootstrap port, or "none", may follow a prefiller's URL.
            if not (role is Role.PREFILL and (word.isdigit() or word.lower() == "none")):
                entry = described.get(worker_url(word), Entry(word))
                port = int(following) if following.isdecimal() else entry.bootstrap_port
                named.insert(
                    len(named) - len(settings.workers), structs.replace(entry, role=role, bootstrap_port=port)
                )
    fleet: dict[str, Entry] = {}
    for entry in named:
        url = worker_url(entry.url)
        if url in fleet and fleet[url].role is not entry.role:
            raise InputError(f"worker {url} has two roles: {fleet[url].role} and {entry.role}")
        fleet[url] = structs.replace(entry, url=url)
    return list(fleet.values())


def worker_url(text: str) -> str:
    """Raises InputError."""
    if "@" in text:
        raise InputError("a worker URL cannot hold credentials; give the workers' key with --api-key")
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https", DNS_SCHEME) and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if valid and re.fullmatch(r"[\d.]+|.*:.*", parts.hostname or ""):
        valid = _is_address(parts.hostname or "")
    if not valid or parts.query or parts.fragment or not re.fullmatch(r"[!-~]*", parts.netloc + parts.path):
        raise InputError(f"{text!r} is not a worker URL; write it like http://host:8000")
    # OpenAI clients' base URLs end in /v1, so that is what people paste.
    return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/').removesuffix('/v1')}"


def _is_address(host: str) -> bool:
    try:
        return bool(ip_address(host))
    except ValueError:
        return False


def _template_text(value: str | None) -> str | None:
    """Like vLLM's flag, a file or the template itself."""
    if not value or "{" in value:
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the chat template {value}: {error}") from None


def _check_keys(settings: Settings) -> None:
    if settings.isolate_tenants and not settings.client_keys:
        raise InputError("--isolate-tenants needs client_keys in the config file")
    classes, seen = {name.lower() for name in settings.slo_classes}, set()
    for number, entry in enumerate(settings.client_keys):
        if not re.fullmatch(r"[!-~]+", entry.key):
            raise InputError(f"client_keys[{number}].key must be ASCII, with no spaces")
        if entry.key in seen:
            raise InputError(f"client_keys[{number}].key is given twice")
        if entry.slo_class and entry.slo_class.lower() not in classes:
            raise InputError(f"client_keys[{number}].slo_class: slo_classes has no {entry.slo_class!r}")
        seen.add(entry.key)


def _check_discovery(settings: Settings) -> None:
    labels = [label for key in _SELECTORS for label in getattr(settings, key)]
    if settings.service_discovery != bool(labels):
        raise InputError("--service-discovery goes with --selector, --prefill-selector or --decode-selector")
    for label in labels:
        if not re.fullmatch(r"[\w./-]+=[\w.-]*", label):
            raise InputError(f"{label!r} is not a label; write it like app=vllm")


def _check(settings: Settings) -> None:
    if settings.redis_url:
        read_redis_url(settings.redis_url)
    if settings.tls_key_path and not settings.tls_cert_path:
        raise InputError("--tls-key-path needs --tls-cert-path")
    if settings.record and settings.processes > 1:
        raise InputError("--record needs --processes 1: each process would give the same prompt other ids")
    _check_keys(settings)
    if settings.otlp_traces_endpoint and not settings.otlp_traces_endpoint.startswith(
        ("http://", "https://")
    ):
        raise InputError(
            "--otlp-traces-endpoint takes OTLP over HTTP, such as http://localhost:4318/v1/traces"
        )
    _check_discovery(settings)
    roles = {worker.role for worker in settings.workers}
    if settings.service_discovery or any(
        worker.url.startswith(DNS_SCHEME) for worker in settings.workers if worker.role is Role.ANY
    ):
        roles |= {Role.PREFILL, Role.DECODE}
    if not roles:
        raise InputError("no workers: give --worker-urls URL..., or --prefill URL and --decode URL")
    aliases = [alias for model in settings.models.values() for alias in model.aliases]
    if repeated := [alias for alias in aliases if aliases.count(alias) > 1 or alias in settings.models]:
        raise InputError(f"the alias {repeated[0]!r} names two models")
    if Role.ANY in roles and sum(worker.role is not Role.COLOCATED for worker in settings.workers) > 1:
        roles |= {Role.PREFILL, Role.DECODE}
    if settings.vllm_pd_disaggregation and not roles >= {Role.PREFILL, Role.DECODE}:
        raise InputError("--vllm-pd-disaggregation needs at least one --prefill URL and one --decode URL")
    if Role.PREFILL in roles and Role.DECODE not in roles:
        raise InputError("--prefill needs at least one --decode URL to send its KV to")
    if settings.api_key and not re.fullmatch(r"[ -~]+", settings.api_key):
        raise InputError("--api-key has a character that cannot stand in a header")
