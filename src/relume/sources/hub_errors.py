"""Turn a failure of the hub's client into one line, with what the hub said."""

import errno
import re
from typing import Any

from relume.sources.hub_cache import cache_folder
from relume.sources.hub_name import HubName
from relume.types.errors import ModelError


class HubError(ModelError):
    """The hub did not give what it was asked for. This says nothing about the model."""


class UnreachableError(HubError):
    """The hub gave no answer, or one that may be different later."""


def explain(name: HubName, error: BaseException, file: str | None = None) -> HubError:
    """`file` is what was being fetched, once the repository has been found."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # the client's wrapper around what went wrong
        error = error.__cause__ or error
    if isinstance(error, errors.HFValidationError):
        return HubError(f"{_not_shown(name)}; check the spelling")
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_answer(name, error, file)
    if file and isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HubError(
            f"{file} of {name.label} cannot be written to {cache_folder()}: {error.strerror}; "
            "make room there, or set HF_HOME to another folder"
        )
    cause = _one_line(str(error).strip().partition("\n")[0]) or type(error).__name__
    if file:
        return UnreachableError(f"downloading {name.label} failed ({cause}); check the network and disk, then retry")
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    return UnreachableError(f"the Hugging Face hub cannot be reached ({cause}); check the spelling and the connection")


def _explain_answer(name: HubName, error: Any, file: str | None) -> HubError:
    from huggingface_hub import errors

    status, words = error.response.status_code, _one_line(error.server_message or "")
    said = f"HTTP {status}: {words}" if words else f"HTTP {status}"
    if status == 429:
        return UnreachableError(
            f"the Hugging Face hub is limiting your requests ({said}); retry {_when(error.response.headers)}, "
            "or log in with `hf auth login` for a higher limit"
        )
    if status >= 500:
        return UnreachableError(f"the Hugging Face hub failed to serve {name.label} ({said}); retry later")
    if isinstance(error, errors.GatedRepoError):
        return HubError(
            f"{name.repository} is gated; accept its terms at https://huggingface.co/{name.repository}, "
            f"then log in with `hf auth login` or set HF_TOKEN ({said})"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return HubError(
            f"{name.repository} has no branch, tag or commit {name.revision!r} ({said}); check the spelling"
        )
    if not file and (status == 404 or isinstance(error, errors.RepositoryNotFoundError)):
        return HubError(
            f"{_not_shown(name)} ({said}); check the spelling or, for a private model, log in with `hf auth login`"
        )
    if status == 401:
        return HubError(
            f"the Hugging Face hub wants a valid token for {name.repository} ({said}); "
            "log in again with `hf auth login`, or correct HF_TOKEN"
        )
    if status == 403:
        return HubError(
            f"access to {name.repository} was refused ({said}); check the spelling, and what your token may read at "
            "https://huggingface.co/settings/tokens"
        )
    what = f"downloading {file} of {name.label}" if file else f"asking the Hugging Face hub for {name.label}"
    return HubError(f"{what} failed ({said}); check the name and HF_ENDPOINT, then retry")


def _not_shown(name: HubName) -> str:
    return f"{name.label} is neither a file or folder here nor a model that the Hugging Face hub shows you"


def _when(headers: Any) -> str:
    limit = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    seconds = headers.get("Retry-After") or (limit[1] if limit else "")
    return f"in {seconds} s" if seconds.isdecimal() else "later"


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300]
