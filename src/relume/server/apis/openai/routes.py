"""The routes of OpenAI's API, and those that other servers have added to it."""

from functools import partial

from relume.server.apis.openai.chat import chat_generation
from relume.server.apis.openai.completions import completion_generation
from relume.server.apis.openai.embeddings import embeddings
from relume.server.apis.openai.errors import error_events
from relume.server.apis.openai.infill import infill_generation
from relume.server.apis.openai.models import list_models, show_model
from relume.server.apis.openai.rerank import rerank
from relume.server.apis.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    InfillRequest,
    RerankRequest,
    TokenizeRequest,
)
from relume.server.apis.openai.tokens import detokenize, tokenize, tokenizer_info
from relume.server.openai_errors import error_response
from relume.server.responses import Dialect
from relume.server.routing import Api, Routes
from relume.server.transport import KEEP_ALIVE_COMMENT


def _add_routes(routes: Routes) -> None:
    routes.generate("/v1/chat/completions", ChatRequest, chat_generation)
    routes.generate("/v1/completions", CompletionRequest, completion_generation)
    routes.generate("/infill", InfillRequest, infill_generation)
    routes.pool("/v1/embeddings", EmbeddingRequest, embeddings)
    routes.pool("/v1/rerank", RerankRequest, rerank)
    routes.pool("/rerank", RerankRequest, rerank)
    routes.pool("/v2/rerank", RerankRequest, partial(rerank, returns_documents=False))
    for path in ("/v1/models", "/v1/models/"):
        routes.show(path, partial(list_models, routes.catalog))
    routes.show("/v1/models/{name:path}", partial(show_model, routes.catalog))
    routes.compute("/tokenize", TokenizeRequest, tokenize)
    routes.compute("/detokenize", DetokenizeRequest, detokenize)
    routes.show("/tokenizer_info", partial(tokenizer_info, routes.catalog))


OPENAI = Api((), Dialect(error_response, error_events, "text/event-stream", KEEP_ALIVE_COMMENT), _add_routes)
