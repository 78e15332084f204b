"""Every request to the hub. All go through `huggingface_hub`, so that its token, endpoint and proxies hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from relume.sources.hub_cache import cache_folder
from relume.sources.hub_errors import explain
from relume.sources.hub_name import HubName
from relume.sources.preview import NoRangesError

_TIMEOUT_SECONDS = 30
_MOST_SKIPPED = 1 << 24  # bytes, of a file that a mirror sends from its start whatever part was asked for


class _HiddenBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


class HubCommit:
    """The commit that a name means now. Files are asked for by its hash, so a push meanwhile mixes nothing."""

    def __init__(self, name: HubName, progress: bool) -> None:
        self._name, self._progress = name, progress
        with self._explained():
            info = HfApi().model_info(name.repository, revision=name.revision, timeout=_TIMEOUT_SECONDS)
            if not (info.sha and info.sha.isalnum()):
                raise ValueError("its answer names no commit")
        self.hash, self.files = info.sha, frozenset(file.rfilename for file in info.siblings or ())

    def download(self, file: str) -> Path:
        bar = None if self._progress else _HiddenBar
        with self._explained(file):
            return Path(
                hf_hub_download(
                    self._name.repository, file, revision=self.hash, cache_dir=cache_folder(), tqdm_class=bar
                )
            )

    def read(self, file: str, start: int, stop: int) -> tuple[bytes, int]:
        """Some bytes of a file, fewer where it ends, and the size of all of it."""
        url = hf_hub_url(self._name.repository, file, revision=self.hash)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        timeout = max(constants.HF_HUB_DOWNLOAD_TIMEOUT, _TIMEOUT_SECONDS)
        with (
            self._explained(file),
            get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response,
        ):
            if response.status_code == 416:  # it is empty
                return b"", 0
            hf_raise_for_status(response)
            size = response.headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code == 206 and size.isdecimal():
                return response.read(), int(size)
            if (size := response.headers.get("Content-Length", "")).isdecimal() and start <= _MOST_SKIPPED:
                return _first_bytes(response.iter_bytes(), stop)[start:], int(size)
        raise NoRangesError(f"the server sends only whole files of {self._name.label}; download the model first")

    @contextmanager
    def _explained(self, file: str | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client's transport errors have no common base
            raise explain(self._name, error, file) from error


def _first_bytes(pieces: Iterator[bytes], count: int) -> bytes:
    data = bytearray()
    while len(data) < count and (piece := next(pieces, b"")):
        data += piece
    return bytes(data[:count])


def is_offline() -> bool:
    return bool(constants.HF_HUB_OFFLINE)
