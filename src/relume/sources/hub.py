"""Models on the Hugging Face hub, kept in its usual cache."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from relume.formats.files import ModelFile
from relume.sources.folder import Folder, choose_model, has_tokenizer
from relume.sources.source import Source, read_json
from relume.types.errors import ModelError

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?::(?P<tag>[^:]+))?", re.ASCII)

ConfigCheck = Callable[[dict[str, Any]], None]


class _UnreachableError(ModelError):
    """The hub gave no answer about a model."""


def resolve_hub(repository: str, tag: str | None, progress: bool, weights: bool, check: ConfigCheck | None) -> Source:
    name = f"{repository}:{tag}" if tag else repository
    cached = _find_cached(repository, name, tag, weights)
    # Only the hub knows whether the one GGUF that was downloaded is the one that a name without a tag means.
    if cached and (tag or (cached.format.one_per_repository and has_tokenizer(cached.files))):
        return cached
    try:
        return _download(repository, name, tag, progress, weights, check)
    except _UnreachableError:
        if cached:
            return cached
        raise


def cache_folder() -> Path:
    """Where `huggingface_hub` keeps downloads, worked out as it documents, to spare importing it."""
    home = os.getenv("HF_HOME") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.getenv("HF_HUB_CACHE") or os.getenv("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(folder)).expanduser()


def _find_cached(repository: str, name: str, tag: str | None, weights: bool) -> Source | None:
    root = cache_folder() / f"models--{repository.replace('/', '--')}"
    with suppress(OSError, ValueError, ModelError):  # absent or incomplete: the download mends it or says why not
        snapshot = root / "snapshots" / (root / "refs" / "main").read_text(encoding="ascii").strip()
        return choose_model(Folder.on_disk(snapshot, repository, nested=True), name, tag, weights)
    return None


def _download(
    repository: str, name: str, tag: str | None, progress: bool, weights: bool, check: ConfigCheck | None
) -> Source:
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def fetch(file: str) -> Path:
        bar = None if progress else Hidden
        path = Path(hf_hub_download(repository, file, cache_dir=cache_folder(), tqdm_class=bar))
        if check and file == "config.json":
            check(read_json(ModelFile.map(path)))
        return path

    try:
        names = {file.rfilename for file in HfApi().model_info(repository, timeout=30).siblings or ()}
    except Exception as error:  # the client's transport errors have no common base
        raise _explain(repository, error) from error
    try:
        return choose_model(Folder(repository, names, fetch), name, tag, weights)
    except ModelError:
        raise
    except Exception as error:
        raise _explain(repository, error, downloading=True) from error


def _explain(repository: str, error: BaseException, downloading: bool = False) -> ModelError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError):  # the client's wrapper around what went wrong
        error = error.__cause__ or error
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated; accept its terms at https://huggingface.co/{repository}, "
            "then log in with `hf auth login` or set HF_TOKEN"
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.HFValidationError) or (status in (401, 403, 404) and not downloading):
        return ModelError(
            f"{repository} is neither a file or folder here nor a model that the Hugging Face hub shows you; "
            "check the spelling or, for a private model, log in with `hf auth login`"
        )
    cause = f"HTTP {status}" if status else str(error).strip().partition("\n")[0][:200] or type(error).__name__
    if downloading:
        return _UnreachableError(f"downloading {repository} failed ({cause}); check the network and disk, then retry")
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    return _UnreachableError(
        f"{repository} is not a file or folder here, is not fully downloaded, and the Hugging Face hub cannot be "
        f"reached ({cause}); check the spelling and the connection"
    )
