"""Which pages in a browser may use the server."""

import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from relume.server.apis import dialect_of
from relume.server.errors import ApiError
from relume.types.errors import ConfigError
from relume.types.settings import brief

ANY_ORIGIN = "*"

# Nobody can register a name under these, and so nobody on the internet can point one at this server.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa", ".lan", ".home")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def read_origin(given: str) -> str:
    """As a browser would spell it."""
    if given == ANY_ORIGIN:
        return given
    scheme, _, place = given.lower().removesuffix("/").partition("://")
    if not (scheme and place) or any(character in place for character in "/*?#@, "):
        raise ConfigError(f"--allow-origin takes * or one origin, like http://localhost:3000; not {brief(given)}")
    return f"{scheme}://{place.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"


class OriginGuard:
    """An ASGI application around another.

    CORS alone would only keep a page from reading an answer: a browser sends a plain POST without asking first.
    So a request that names an origin is refused unless that is allowed, or is the server's own.
    """

    def __init__(self, app: ASGIApp, allowed: Sequence[str], has_key: bool) -> None:
        self._app, self._allowed, self._has_key = app, allowed, has_key
        self._shared = CORSMiddleware(
            app,
            allow_origins=allowed,
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["X-Relume-Ignored", "Retry-After"],
            allow_private_network=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        origin = headers.get("origin")
        if origin is not None and (origin in self._allowed or ANY_ORIGIN in self._allowed):
            await self._shared(scope, receive, send)
        elif origin is None or self._is_own(origin, headers):
            await self._app(scope, receive, send)
        else:
            message = f"pages of {brief(origin):.200} may not use this server; name that origin with --allow-origin"
            failure = ApiError(message, 403, code="origin_not_allowed")
            await dialect_of(scope["path"]).error_response(failure)(scope, receive, send)

    def _is_own(self, origin: str, headers: Headers) -> bool:
        """A stranger can point the name of a page at this server's address, and then looks like its own page.

        That fails under TLS, which is where browsers send Sec-Fetch-Site, and gains nothing against a key.
        """
        if "sec-fetch-site" in headers:  # right also behind a proxy that changes the Host header
            return headers["sec-fetch-site"] == "same-origin"
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        if not page.hostname or page.netloc != headers.get("host"):
            return False
        return self._has_key or page.scheme == "https" or _is_private(page.hostname)


def _is_private(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return "." not in host or host.endswith(_PRIVATE_DOMAINS)
