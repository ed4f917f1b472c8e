"""Fetches a model's tokenizer files from the Hugging Face hub, or finds them in its cache."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import disable_progress_bars

from kvrouter.errors import InputError

_ANSWER_SECONDS = 3
_TOKENIZER = "tokenizer.json"
_BESIDE_IT = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "config.json",
    "generation_config.json",
    "params.json",
]


class HubError(InputError):
    """The message names the cause and the remedy, and never holds the token."""

    def __init__(self, message: str, needed: Sequence[str] = (_TOKENIZER, "tokenizer_config.json")) -> None:
        super().__init__(message)
        self.needed = needed  # the files that the model is known to have


def download(model: str, revision: str | None) -> Path:
    """The folder with all of the files. Only those that the cache lacks are fetched. Raises HubError."""
    disable_progress_bars()
    try:
        # This call takes a timeout: a silent hub must not keep cached files from use.
        info = hub.model_info(model, revision=revision, timeout=_ANSWER_SECONDS)
    except Exception as error:
        raise HubError(_explain(error, model, revision)) from None
    listed = [file.rfilename for file in info.siblings or ()]
    if _TOKENIZER not in listed:
        raise HubError(f"{model} has no {_TOKENIZER}; name a folder or hub id that has one with --tokenizer")
    names = [name for name in listed if any(fnmatch(name, pattern) for pattern in _BESIDE_IT)]
    # It comes last, so a download that fails halfway leaves nothing that could be taken for a model.
    names.append(_TOKENIZER)
    try:
        paths = [hub.hf_hub_download(model, name, revision=info.sha) for name in names]
    except Exception as error:
        raise HubError(_explain(error, model, revision), names) from None
    # Asking by the revision's name makes the cache point it at this commit, now that all of it is there.
    with suppress(Exception):
        hub.hf_hub_download(model, _TOKENIZER, revision=revision, etag_timeout=_ANSWER_SECONDS)
    return Path(paths[-1]).parent


def cached(model: str, revision: str | None, needed: Sequence[str]) -> Path | None:
    """The folder in the cache, unless it is known to lack a file."""
    try:
        # Where the library has kept the model's list of files, it checks the folder against that.
        folder = hub.snapshot_download(
            model, revision=revision, allow_patterns=[_TOKENIZER, *_BESIDE_IT], local_files_only=True
        )
    except (OSError, errors.HFValidationError):
        return None
    if all(Path(folder, name).exists() for name in needed):
        return Path(folder)
    return None


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    # It says only that the cache has no stand-in for a file that could not be fetched.
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated; set HF_TOKEN to the token of an account that has been given access"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision or 'main'}; give the workers' with --tokenizer-revision"
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{model} is private, or not on the hub; "
            "set HF_TOKEN to a token that can read it, or name a folder or hub id with --tokenizer"
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response is not None:
        status = error.response.status_code
        if status in (401, 403):
            return (
                f"the hub refuses access with status {status}; set HF_TOKEN to a token that can read {model}"
            )
        return f"the hub answers with status {status}"
    if isinstance(error, errors.HFValidationError):
        return f"{model} is neither a folder nor a hub id; name one with --tokenizer"
    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set, so nothing is downloaded"
    # An HTTP library quotes a header that it cannot send.
    if isinstance(error, UnicodeEncodeError) or "Bearer" in str(error):
        return "the token has a character that cannot stand in a header; set HF_TOKEN again"
    return f"the download failed with {type(error).__name__}: {error}"
