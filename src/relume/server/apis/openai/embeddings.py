"""/v1/embeddings."""

from base64 import b64encode
from typing import cast

import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response

from relume.server.apis.openai.schemas import EmbeddingRequest
from relume.server.cards import Task
from relume.server.errors import ApiError
from relume.server.pooling import Pooled, Pooling
from relume.server.preparation import Preparation
from relume.server.retrieval import prepare_embedding
from relume.server.transport import long_json_response


def embeddings(body: EmbeddingRequest, preparation: Preparation) -> Pooling:
    given = body.input
    if not given:
        raise ApiError("input is empty; give a text, or a list of texts", param="input")
    is_one = isinstance(given, str) or isinstance(given[0], int)
    inputs = cast("list[str | list[int]]", [given] if is_one else given)
    model = preparation.retriever(body.model, Task.EMBED)
    role = "document" if body.input_type == "passage" else body.input_type
    if role and not any(model.retriever.settings.prompts.values()):
        preparation.exchange.ignored.append("input_type")
    submissions = prepare_embedding(model, inputs, preparation, body.truncate, body.dimensions, role)

    def write(pooled: Pooled) -> Response:
        vectors = (_base64(each) if body.encoding_format == "base64" else each.tolist() for each in pooled.vectors)
        data = ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(vectors))
        usage = {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens}
        return long_json_response({"object": "list", "model": model.card.name, "usage": usage}, "data", data)

    return Pooling(model, submissions, write)


def _base64(vector: NDArray[np.float32]) -> str:
    return b64encode(vector.astype("<f4").tobytes()).decode()
