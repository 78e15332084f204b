"""Tells the decoder from the vision tower in a model that has both: one from Hugging Face, or a GGUF of Ollama's."""

import re
from dataclasses import replace
from typing import Any

from relume.formats.checkpoint import Checkpoint, Kind
from relume.models.metadata import Metadata
from relume.types.errors import ModelError

_QWEN = {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5}
# By config.json's model_type: the defaults of its `text_config`.
DECODERS: dict[str, dict[str, Any]] = {
    "gemma3": {"model_type": "gemma3_text"},
    "gemma4": {"model_type": "gemma4_text"},
    "gemma4_unified": {"model_type": "gemma4_unified_text"},
    "idefics3": {"model_type": "llama"},
    "llava": {"model_type": "llama"},
    "lfm2_vl": {"model_type": "lfm2"},
    "lfm3_vl": {"model_type": "lfm3"},
    "mistral3": {"model_type": "mistral"},
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    "smolvlm": {"model_type": "llama"},
}
_TEXT_ONLY = ("gemma4", "gemma4_unified", "lfm2_vl", "lfm3_vl", "mistral3")  # Relume does not run their towers

# Each version of transformers has nested these in its own way. The match is what a name sheds.
_TOWER = re.compile(r"(model\.)?((vision_tower\.|vision_model\.|visual\.)+|(?=connector\.|multi_modal_projector\.))")
TOWER_PREFIXES: dict[Kind, re.Pattern[str]] = {"gguf": re.compile(r"v\."), "safetensors": _TOWER}
_DECODER = re.compile(r"^language_model\.|(?<=^model\.)(text_model|language_model)\.")


def wraps_decoder(config: dict[str, Any]) -> bool:
    return isinstance(kind := config.get("model_type"), str) and kind in DECODERS


def has_tower(config: dict[str, Any]) -> bool:
    return wraps_decoder(config) and config["model_type"] not in _TEXT_ONLY


def decoder_part(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint of a text model."""
    whole, settings = checkpoint.metadata, Metadata(checkpoint.metadata)
    settings.section("text_config")
    settings.refuse("quantization_config")
    defaults = DECODERS[whole["model_type"]]
    config = {**defaults, **(whole.get("text_config") or whole)}
    if whole["model_type"].startswith("qwen"):  # its decoder goes by names of its own, or by the whole's
        config["model_type"] = defaults["model_type"]
    if settings.flag("tie_word_embeddings", False):
        config["tie_word_embeddings"] = True
    names = {name: _DECODER.sub("", name) for name in _names(checkpoint) if not _TOWER.match(name)}
    return replace(_renamed(checkpoint, names), metadata=config)


def holds_own_tower(keys: dict[str, Any]) -> bool:
    """Whether a GGUF has a tower that Relume reads beside its decoder."""
    return any(f"{architecture}.vision.block_count" in keys for architecture in ("qwen35", "qwen35moe"))


def tower_part(checkpoint: Checkpoint) -> Checkpoint:
    tower = TOWER_PREFIXES[checkpoint.kind]
    names = {name: name[match.end() :] for name in _names(checkpoint) if (match := tower.match(name))}
    return _renamed(checkpoint, names)


def _names(checkpoint: Checkpoint) -> list[str]:
    return [*checkpoint.tensors, *checkpoint.other_tensors]


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> Checkpoint:
    if len(set(names.values())) < len(names):
        raise ModelError("The model holds a tensor under both its older and its newer name; download it again.")
    return replace(
        checkpoint,
        tensors={names[name]: tensor for name, tensor in checkpoint.tensors.items() if name in names},
        other_tensors={names[name]: kind for name, kind in checkpoint.other_tensors.items() if name in names},
    )
