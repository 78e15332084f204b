"""The API key."""

import hmac

from starlette.requests import Request

from relume.server.errors import ApiError


def check_key(request: Request, api_key: str | None) -> None:
    """Anthropic's clients send it in a header of its own, and may send something else as the bearer."""
    if api_key is None:
        return
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    if not any(hmac.compare_digest(each.strip().encode("latin-1"), api_key.encode()) for each in given):
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise ApiError(message, 401, code="invalid_api_key")
