"""The routes of Anthropic's API. Its clients also read /v1/models, which is among OpenAI's."""

from relume.server.apis.anthropic.errors import error_events, error_response
from relume.server.apis.anthropic.events import PING
from relume.server.apis.anthropic.messages import count_tokens, message_generation
from relume.server.apis.anthropic.schemas import CountRequest, MessagesRequest
from relume.server.responses import Dialect
from relume.server.routing import Api, Routes


def _add_routes(routes: Routes) -> None:
    routes.generate("/v1/messages", MessagesRequest, message_generation)
    routes.compute("/v1/messages/count_tokens", CountRequest, count_tokens)


# A base URL that ends in /v1 is a common slip, whose advice the client should be able to read.
_PATHS = ("/v1/messages", "/v1/v1/messages")

ANTHROPIC = Api(_PATHS, Dialect(error_response, error_events, "text/event-stream", PING), _add_routes)
