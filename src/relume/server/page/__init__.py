"""The chat page: static files that talk to OpenAI's routes. To read it, start at `chat.js`."""

from functools import partial
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = files(__name__)
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
_POLICY = (
    "default-src 'self'",
    "img-src data:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to read any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",  # with "no-referrer", some browsers hide even the page's own origin
    "Cache-Control": "no-cache",  # the modules of two releases must not mix
}

# The file that each path serves.
PAGE_FILES = {"/": "index.html", "/chat.js": "chat.js", "/chat.css": "chat.css"} | {
    f"/{folder}/{file.name}": f"{folder}/{file.name}"
    for folder in ("scripts", "styles", "vendor")
    for file in (_FOLDER / folder).iterdir()
    if PurePosixPath(file.name).suffix in _MEDIA_TYPES
}


def page_routes() -> list[Route]:
    return [
        Route(path, partial(_send_file, (_FOLDER / name).read_bytes(), _MEDIA_TYPES[PurePosixPath(name).suffix]))
        for path, name in PAGE_FILES.items()
    ]


async def _send_file(content: bytes, media_type: str, request: Request) -> Response:
    return Response(content, headers=_HEADERS, media_type=media_type)
