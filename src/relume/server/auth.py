"""The API key."""

import hmac

from starlette.requests import Request

from relume.server.errors import ApiError


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode())):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"
        raise ApiError(message, 401, code="invalid_api_key")
