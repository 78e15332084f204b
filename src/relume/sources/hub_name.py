"""The ways to name a model on the Hugging Face hub: owner/name@REVISION:TAG, or the address of one of its pages."""

import re
from dataclasses import dataclass
from posixpath import dirname
from urllib.parse import parse_qs, unquote, urlsplit

from relume.types.errors import ModelError

MAIN = "main"

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
_ONE_REVISION = r"refs/(pr|convert)/[^/:]+|[^/:]+"  # in an address, other revisions have their slashes escaped
_NAME = re.compile(rf"(?P<repository>{_REPOSITORY})(@(?P<revision>[^:]*))?(:(?P<tag>[^:]+))?", re.ASCII)
_HOST = re.compile(r"(?P<uri>hf://(models/)?)|(https?://)?(www\.)?(hf|huggingface)\.co(/|$)", re.IGNORECASE)
_URI = re.compile(rf"(?P<repository>{_REPOSITORY})(@(?P<revision>{_ONE_REVISION}))?/(?P<path>.*)", re.ASCII)
_PAGE = re.compile(rf"(?P<repository>{_REPOSITORY})/(?P<page>[a-z]+)(/(?P<rest>.*))?", re.ASCII)
_PLACE = re.compile(rf"(?P<revision>{_ONE_REVISION})/?(?P<path>.*)")
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # it becomes a path in the cache
_PIECE = re.compile(r"\.gguf[.-](part\d+of\d+|split-[a-z]+)$", re.IGNORECASE)  # cut at any byte, unlike a shard
_FILE_PAGES = ("blob", "resolve", "raw", "blame")
_NOT_MODELS = ("datasets", "spaces", "collections", "papers", "blog", "docs", "buckets")
_WEIGHTS = (".gguf", ".safetensors")


@dataclass(frozen=True)
class HubName:
    """`tag` is a word in a GGUF's name, the path of a file, or that of a subfolder with a slash at its end."""

    repository: str
    tag: str | None = None
    revision: str = MAIN

    def __post_init__(self) -> None:
        if not _REVISION.fullmatch(self.revision):
            raise ModelError(
                f"{self.revision!r:.60} is not a revision of {self.repository}; "
                "put a branch, a Git tag or a commit after the @, or leave the @ out"
            )

    @property
    def label(self) -> str:
        """The name without its tag."""
        return self.repository if self.revision == MAIN else f"{self.repository}@{self.revision}"

    def __str__(self) -> str:
        return f"{self.label}:{self.tag}" if self.tag else self.label


def parse_hub_name(text: str) -> HubName | None:
    """None if `text` can only be meant as a path, or is the address of another site."""
    if host := _HOST.match(text := text.strip()):
        after_host = text[host.end() :]
        return (_parse_uri(after_host) if host["uri"] else None) or _parse_address(text, after_host)
    is_path = ":" not in text and text.lower().endswith((*_WEIGHTS, ".bin", ".json"))
    return None if is_path else _parse_name(text)


def _parse_name(text: str) -> HubName | None:
    if not (match := _NAME.fullmatch(text)):
        return None
    tag, revision = match["tag"], match["revision"]
    if tag and revision is None and "@" in tag and not tag.lower().endswith(_WEIGHTS):
        tag, _, revision = tag.partition("@")
    if tag in ("", "latest"):  # Ollama's word for no tag
        tag = None
    return HubName(match["repository"], tag, MAIN if revision is None else revision)


def _parse_uri(after_scheme: str) -> HubName | None:
    """As `hf download` takes it: hf://owner/name@REVISION/PATH."""
    if not (match := _URI.fullmatch(after_scheme)) or after_scheme.partition("/")[0] in _NOT_MODELS:
        return None
    path, revision = match["path"], unquote(match["revision"] or MAIN)
    if revision == "refs":  # only a revision follows the name
        return None
    is_file = re.search(r"\.[a-z]\w*$", path)
    return HubName(match["repository"], _tag_for_file(path) if is_file else _tag_for_folder(path.strip("/")), revision)


def _parse_address(address: str, after_host: str) -> HubName:
    parts = urlsplit("/" + after_host.lstrip("/"))
    path = parts.path.strip("/")
    end = "/" if ":" in path and parts.path.endswith("/") else ""  # after a tag, it means a subfolder
    name = _parse_page(path) or _parse_name(unquote(path).removesuffix(".git") + end)
    if not name or path.partition("/")[0] in _NOT_MODELS:
        raise ModelError(f"{address} is not the address of a model; give its page, or its name as owner/name")
    if shown := parse_qs(parts.query).get("show_file_info"):  # the panel that opens from a quantisation's button
        return HubName(name.repository, _tag_for_file(shown[0]), name.revision)
    return name


def _parse_page(path: str) -> HubName | None:
    if not (match := _PAGE.fullmatch(path)):
        return None
    repository, page, place = match["repository"], match["page"], _PLACE.fullmatch(match["rest"] or "")
    if place and page in (*_FILE_PAGES, "tree", "commit", "commits"):
        inside = unquote(place["path"])
        tag = _tag_for_file(inside) if page in _FILE_PAGES else _tag_for_folder(inside if page == "tree" else "")
        return HubName(repository, tag, unquote(place["revision"]))
    return HubName(repository) if page in ("discussions", "tree", "commits") else None


def _tag_for_file(path: str) -> str | None:
    """A README or a config stands for the model beside it."""
    if _PIECE.search(path):
        raise ModelError(f"{path!r:.200} is a piece of a GGUF; download all pieces, join them with cat, and give that")
    return path if path.lower().endswith(_WEIGHTS) else _tag_for_folder(dirname(path))


def _tag_for_folder(path: str) -> str | None:
    return f"{path}/" if path else None
