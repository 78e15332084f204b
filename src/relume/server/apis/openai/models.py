"""/v1/models."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request

from relume.server.cards import ModelCard
from relume.server.catalog import Catalog


def list_models(catalog: Catalog, request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [_model(catalog, card) for card in catalog.cards]}


def show_model(catalog: Catalog, request: Request) -> dict[str, Any]:
    return _model(catalog, catalog.card(request.path_params["name"], exact=True))


def _model(catalog: Catalog, card: ModelCard) -> dict[str, Any]:
    return {
        "id": card.name,
        "object": "model",
        "created": int(card.modified),
        "owned_by": "relume",
        "max_model_len": card.context_length,
        "capabilities": card.capabilities,
        "loaded": (card.parent or card.name) in catalog.loaded,
        "parent": card.parent or None,
        # Anthropic's clients ask at the same path.
        "type": "model",
        "display_name": card.name,
        "created_at": datetime.fromtimestamp(int(card.modified), UTC).isoformat(),
        "max_input_tokens": card.context_length,
    }
