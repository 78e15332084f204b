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
    "mistral3": {"model_type": "mistral", "tie_word_embeddings": True},
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _QWEN,
    "qwen3_5": {"model_type": "qwen3_5_text"},
    "qwen3_5_moe": {"model_type": "qwen3_5_moe_text"},
    "qwen3_vl": {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": {"model_type": "qwen3_vl_moe_text"},
    "qwen4": {"model_type": "qwen4_text"},
    "qwen4_exp": {"model_type": "qwen4_exp_text"},
    "qwen4_moe": {"model_type": "qwen4_moe_text"},
    "smolvlm": {"model_type": "llama"},
}
_TEXT_ONLY = ("lfm2_vl", "lfm3_vl", "mistral3")  # Relume does not run their towers
_OLLAMA_TOWERS = ("gemma4", "qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe")  # by general.architecture

# Each version of transformers has nested these in its own way. The match is what a name sheds.
_TOWER = re.compile(
    r"(model\.)?((vision_tower\.|vision_model\.|visual\.)+"
    r"|(?=connector\.|multi_modal_projector\.|embed_vision\.|vision_embedder\.))"
)
_GGUF_TOWER = re.compile(r"(?=v\.|mm\.|model\.vision_tower\.)")  # the last is what Ollama left unrenamed
TOWER_PREFIXES: dict[Kind, re.Pattern[str]] = {"gguf": _GGUF_TOWER, "safetensors": _TOWER, "openvino": _TOWER}
_AUDIO = re.compile(r"(model\.)?(audio_tower|embed_audio)\.|(mm\.)?a\.")
_DECODER = re.compile(r"^language_model\.|(?<=^model\.)(text_model|language_model)\.")


def wraps_decoder(config: dict[str, Any]) -> bool:
    return isinstance(kind := config.get("model_type"), str) and kind in DECODERS


def has_tower(config: dict[str, Any]) -> bool:
    if not wraps_decoder(config) or config["model_type"] in _TEXT_ONLY:
        return False
    return not config["model_type"].startswith("gemma4") or config.get("vision_config") is not None  # optional there


def has_other_tower(metadata: dict[str, Any]) -> bool:
    """Whether a config.json or a GGUF has a tower beside its decoder that Relume does not run."""
    if wraps_decoder(metadata):
        return metadata["model_type"] in _TEXT_ONLY
    return f"{metadata.get('general.architecture')}.vision.block_count" in metadata and not holds_own_tower(metadata)


def has_audio(checkpoint: Checkpoint) -> bool:
    """Such weights belong to neither part."""
    return any(map(_AUDIO.match, [*checkpoint.tensors, *checkpoint.other_tensors]))


def decoder_part(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint of a text model."""
    whole, settings = checkpoint.metadata, Metadata(checkpoint.metadata)
    settings.section("text_config")
    settings.refuse("quantization_config")
    defaults = DECODERS[whole["model_type"]]
    config = {**defaults, **(whole.get("text_config") or whole)}
    if whole["model_type"].startswith("qwen"):  # its decoder goes by names of its own, or by the whole's
        config["model_type"] = defaults["model_type"]
    if whole["model_type"].startswith("qwen3_vl"):  # its decoder must know how many of the tower's layers reach it
        config["vision_config"] = whole.get("vision_config") or {}
    if settings.flag("tie_word_embeddings", False):
        config["tie_word_embeddings"] = True
    names = {name: _DECODER.sub("", name) for name in _names(checkpoint) if not _TOWER.match(name)}
    return replace(_renamed(checkpoint, names), metadata=config)


def holds_own_tower(keys: dict[str, Any]) -> bool:
    """Whether a GGUF has a tower that Relume reads beside its decoder."""
    return any(f"{architecture}.vision.block_count" in keys for architecture in _OLLAMA_TOWERS)


def tower_part(checkpoint: Checkpoint) -> Checkpoint:
    is_mmproj = checkpoint.metadata.get("general.architecture") == "clip"
    tower = re.compile("") if is_mmproj else TOWER_PREFIXES[checkpoint.kind]
    names = {name: name[match.end() :] for name in _names(checkpoint) if (match := tower.match(name))}
    return _renamed(checkpoint, names)


def _names(checkpoint: Checkpoint) -> list[str]:
    return [name for name in (*checkpoint.tensors, *checkpoint.other_tensors) if not _AUDIO.match(name)]


def _renamed(checkpoint: Checkpoint, names: dict[str, str]) -> Checkpoint:
    if len(set(names.values())) < len(names):
        raise ModelError("The model holds a tensor under both its older and its newer name; download it again.")
    return replace(
        checkpoint,
        tensors={
            names[name]: tensor if tensor.shape else replace(tensor, shape=(1,))  # a scalar, as GGUF has it
            for name, tensor in checkpoint.tensors.items()
            if name in names
        },
        other_tensors={names[name]: kind for name, kind in checkpoint.other_tensors.items() if name in names},
    )
