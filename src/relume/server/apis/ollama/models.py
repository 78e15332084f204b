"""/api/tags, /api/show and /api/ps. None of them loads a model."""

from datetime import UTC, datetime
from hashlib import sha256
from typing import Any

from starlette.requests import Request

from relume.server.apis.ollama.schemas import ShowRequest
from relume.server.cards import ModelCard, Task
from relume.server.catalog import Catalog
from relume.server.preparation import Preparation

_TAG = ":latest"
_NEVER = "2200-01-01T00:00:00Z"  # Ollama too writes a far date for a model that does not expire
_CAPABILITIES = ("insert", "tools", "thinking", "vision")  # those of a card that Ollama knows


def tagged(card: ModelCard) -> str:
    """Every name in Ollama has a tag, and clients look for it in the list."""
    return card.name if ":" in card.name else card.name + _TAG


def untagged(name: str) -> str:
    return name.removesuffix(_TAG)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def list_models(catalog: Catalog, request: Request) -> dict[str, Any]:
    return {"models": [_entry(card) for card in catalog.cards]}


def list_loaded(catalog: Catalog, request: Request) -> dict[str, Any]:
    return {"models": [_loaded_entry(model.card) for model in catalog.loaded.values()]}


def show_model(catalog: Catalog, body: ShowRequest, preparation: Preparation) -> dict[str, Any]:
    card = catalog.card(untagged(body.model or body.name))
    preparation.exchange.ignored += ["verbose"] * body.verbose
    return {
        "modelfile": "",
        "parameters": f"num_ctx {card.context_length}",  # some editors read the context from here
        "template": card.chat_template,
        "details": _details(card),
        "model_info": {
            "general.architecture": card.architecture,
            "general.basename": card.name,
            "general.parameter_count": card.parameters,
            f"{card.architecture}.context_length": card.context_length,
            **({f"{card.architecture}.embedding_length": card.dimensions} if card.dimensions else {}),
        },
        "capabilities": _capabilities(card),
        "modified_at": timestamp(card.modified),
    }


def _entry(card: ModelCard) -> dict[str, Any]:
    return {
        "name": tagged(card),
        "model": tagged(card),
        "modified_at": timestamp(card.modified),
        "size": card.weight_bytes,
        "digest": sha256(repr(card).encode()).hexdigest(),  # clients need an id; hashing the weights would be slow
        "details": _details(card),
        "capabilities": _capabilities(card),
    }


def _loaded_entry(card: ModelCard) -> dict[str, Any]:
    size_vram = card.weight_bytes if card.on_accelerator else 0
    return _entry(card) | {"expires_at": _NEVER, "size_vram": size_vram, "context_length": card.context_length}


def _details(card: ModelCard) -> dict[str, Any]:
    size = f"{card.parameters / 1e9:.1f}B" if card.parameters >= 1e9 else f"{card.parameters / 1e6:.2f}M"
    return {
        "parent_model": card.parent,
        "format": card.file_format,
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": size,
        "quantization_level": card.tensor_type,
        "context_length": card.context_length,
    }


def _capabilities(card: ModelCard) -> list[str]:
    if card.task is not Task.GENERATE:
        return card.capabilities
    return ["completion", *(name for name in card.capabilities if name in _CAPABILITIES)]
