"""A tokenizer as plain data, which the model cache can keep."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from relume.formats.checkpoint import Checkpoint, Kind
from relume.formats.files import quoted
from relume.sources.source import Source
from relume.text.encoder_vocabularies import without_spelt_control_tokens
from relume.text.ordinary_text import without_false_control_tokens
from relume.text.settings import TokenizerSettings
from relume.text.vocabulary_index import build_index
from relume.types.errors import ModelError

SPEC_VERSION = 4  # raise it whenever the same files would give another spec

Read = tuple[dict[str, Any], TokenizerSettings]  # a definition, and settings


# A start from the model cache imports neither reader.
def _read_gguf(source: Source, metadata: dict[str, Any]) -> Read:
    from relume.text.from_gguf import read_gguf_tokenizer

    return read_gguf_tokenizer(metadata, source.name)


def _read_hugging_face(source: Source, metadata: dict[str, Any]) -> Read:
    from relume.text.from_hugging_face import read_hugging_face_tokenizer

    return read_hugging_face_tokenizer(source, metadata)


READERS: dict[Kind, Callable[[Source, dict[str, Any]], Read]] = {
    "gguf": _read_gguf,
    "safetensors": _read_hugging_face,
    "openvino": _read_hugging_face,
}


@dataclass(frozen=True)
class TokenizerSpec:
    definition: bytes = field(repr=False)  # the JSON that `tokenizers` loads
    settings: dict[str, Any]  # the fields of `TokenizerSettings`
    index: bytes | None = field(default=None, repr=False)  # what `VocabularyIndex` reads


def read_tokenizer_spec(source: Source, checkpoint: Checkpoint | None = None, indexed: bool = False) -> TokenizerSpec:
    """`checkpoint`, if the source is already open, saves parsing its header again.

    An index takes about as long to build as the tokenizer, so only a spec that will be stored gains by `indexed`.
    """
    metadata = checkpoint.metadata if checkpoint else source.read_metadata()
    try:
        definition, settings = READERS[source.kind](source, metadata)
        for token in definition["added_tokens"]:
            if token["id"] in settings.infill_token_ids.values():  # Qwen's files would let any code spell them
                token.update(special=True, normalized=False)
        definition["added_tokens"] = without_false_control_tokens(definition, settings)
        if "merges" in definition["model"]:
            definition["model"]["merges"] = _ready_merges(definition)
        elif isinstance(definition["model"]["vocab"], list):
            definition["model"]["vocab"] = without_spelt_control_tokens(definition)
        # Encoding can fail, since JSON can spell half a surrogate pair.
        stored = json.dumps(definition, ensure_ascii=False, separators=(",", ":")).encode()
        index = build_index(definition) if indexed else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        fault = f"it lacks {quoted(error.args[0])}" if isinstance(error, KeyError) else str(error)[:200]
        raise ModelError(
            f"the tokenizer of {source.name} is damaged: {fault}; download it again, or pass another as tokenizer="
        ) from error
    return TokenizerSpec(stored, vars(settings), index)


def _ready_merges(definition: dict[str, Any]) -> list[Any]:
    """Check the merges, drop any by which plain text could become a control token, and spell them to load fast."""
    merges, vocabulary = definition["model"]["merges"], definition["model"]["vocab"]
    if merges and isinstance(merges[0], str):
        lines, products = merges, [merge.replace(" ", "") for merge in merges]
    else:
        lines, products = [f"{left} {right}" for left, right in merges], [left + right for left, right in merges]
    if missing := [product for product in products if product not in vocabulary]:
        raise KeyError(missing[0])  # `tokenizers` checks the two halves, but can panic on this
    # "left right" loads a fifth faster than a pair, but `tokenizers` takes a line like "#version 2" for a comment.
    whole = "\n".join(lines)
    if whole.count(" ") == len(lines) and "#version" not in whole:
        merges = lines
    elif lines is merges:
        merges = [line.split(" ") for line in lines]
    control = {token["content"] for token in definition["added_tokens"] if token["special"]}
    return [merge for merge, product in zip(merges, products, strict=True) if product not in control]
