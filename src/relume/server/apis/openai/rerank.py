"""/v1/rerank, in the form that Jina's and Cohere's clients share."""

from typing import Any
from uuid import uuid4

from starlette.responses import Response

from relume.server.apis.openai.schemas import RerankRequest
from relume.server.cards import Task
from relume.server.pooling import Pooled, Pooling
from relume.server.preparation import Preparation
from relume.server.retrieval import prepare_ranking
from relume.server.transport import long_json_response


def rerank(body: RerankRequest, preparation: Preparation, returns_documents: bool = True) -> Pooling:
    """`returns_documents` is the route's default."""
    model, texts = preparation.retriever(body.model, Task.RERANK), [document.text for document in body.documents]
    submissions = prepare_ranking(model, body.query, texts, preparation, body.truncate, body.max_tokens_per_doc)
    with_texts = returns_documents if body.return_documents is None else body.return_documents
    if with_texts:
        preparation.expect("documents", 40 * sum(map(len, texts)))  # as escapes, in three copies

    def result(index: int, score: float) -> dict[str, Any]:
        return {"index": index, "relevance_score": score} | ({"document": {"text": texts[index]}} if with_texts else {})

    def write(pooled: Pooled) -> Response:
        scores = pooled.scores
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
        usage = {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens}
        head = {"id": f"rerank-{uuid4().hex}", "object": "list", "model": model.card.name, "usage": usage}
        return long_json_response(head, "results", (result(index, scores[index]) for index in best))

    return Pooling(model, submissions, write)
