"""/api/embed, and the older /api/embeddings. Without a text, they load or unload the model."""

from time import perf_counter

from starlette.responses import Response

from relume.server.apis.ollama.models import tagged, untagged
from relume.server.apis.ollama.schemas import EmbedRequest, OlderEmbedRequest
from relume.server.apis.ollama.start import load_or_unload
from relume.server.cards import Task
from relume.server.catalog import Catalog
from relume.server.pooling import Pooled, Pooling
from relume.server.preparation import Preparation
from relume.server.retrieval import prepare_embedding
from relume.server.transport import json_response, long_json_response


def embed(catalog: Catalog, body: EmbedRequest, preparation: Preparation) -> Pooling | Response:
    card, exchange = catalog.card(untagged(body.model), Task.EMBED), preparation.exchange
    if not body.input:
        load_or_unload(catalog, card, body.keep_alive, preparation)
        return json_response({"model": tagged(card), "embeddings": []})
    exchange.ignored += ["keep_alive"] * (body.keep_alive is not None)
    asked = perf_counter()
    model, load_seconds = preparation.retriever(card.name, Task.EMBED), perf_counter() - asked
    texts = [body.input] if isinstance(body.input, str) else body.input

    def write(pooled: Pooled) -> Response:
        head = {
            "model": tagged(card),
            "total_duration": round(1e9 * (perf_counter() - exchange.arrived)),
            "load_duration": round(1e9 * load_seconds),
            "prompt_eval_count": pooled.tokens,
        }
        return long_json_response(head, "embeddings", (row.tolist() for row in pooled.vectors))

    return Pooling(model, prepare_embedding(model, texts, preparation, body.truncate, body.dimensions or None), write)


def embed_one(catalog: Catalog, body: OlderEmbedRequest, preparation: Preparation) -> Pooling | Response:
    card = catalog.card(untagged(body.model), Task.EMBED)
    if not body.prompt:
        load_or_unload(catalog, card, body.keep_alive, preparation)
        return json_response({"embedding": []})
    preparation.exchange.ignored += ["keep_alive"] * (body.keep_alive is not None)
    model = preparation.retriever(card.name, Task.EMBED)
    submissions = prepare_embedding(model, [body.prompt], preparation, body.truncate, param="prompt")
    return Pooling(model, submissions, lambda pooled: json_response({"embedding": pooled.vectors[0].tolist()}))
