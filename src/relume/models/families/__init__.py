"""Finds a checkpoint's family. A family reads the config, takes the weights and returns the config."""

import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

from relume.formats.checkpoint import Checkpoint, Kind
from relume.models.decoder import DecoderConfig
from relume.models.families import (
    gemma2,
    gemma3,
    gpt2,
    granite,
    llama,
    mistral,
    phi3,
    qwen,
    qwen3_5,
    qwen3_5_gguf,
    smollm3,
)
from relume.models.metadata import Metadata
from relume.models.multimodal import decoder_part, has_tower
from relume.models.plan import ModelPlan
from relume.models.weights import Weights
from relume.types.errors import ModelError

Family: TypeAlias = Callable[[Metadata, Weights], DecoderConfig]

# By config.json's model_type.
HF_FAMILIES: dict[str, Family] = {
    "gemma2": gemma2.from_hf,
    "gemma3_text": gemma3.from_hf,
    "gpt2": gpt2.from_hf,
    "granite": granite.from_hf,
    "llama": llama.from_hf,
    "ministral": mistral.mistral_from_hf,
    "mistral": mistral.mistral_from_hf,
    "mixtral": mistral.mixtral_from_hf,
    "phi3": phi3.from_hf,
    "qwen2": qwen.qwen2_from_hf,
    "qwen3": qwen.qwen3_from_hf,
    "qwen3_5_moe_text": qwen3_5.moe_from_hf,
    "qwen3_5_text": qwen3_5.dense_from_hf,
    "qwen3_moe": qwen.qwen3_moe_from_hf,
    "smollm3": smollm3.from_hf,
}

# By general.architecture.
GGUF_FAMILIES: dict[str, Family] = {
    "gemma2": gemma2.from_gguf,
    "gemma3": gemma3.from_gguf,
    "gpt2": gpt2.from_gguf,
    "granite": granite.from_gguf,
    "llama": llama.from_gguf,
    "phi3": phi3.from_gguf,
    "qwen2": qwen.qwen2_from_gguf,
    "qwen2vl": qwen.qwen2_from_gguf,
    "qwen3": qwen.qwen3_from_gguf,
    "qwen35": qwen3_5_gguf.dense_from_gguf,
    "qwen35moe": qwen3_5_gguf.moe_from_gguf,
    "qwen3moe": qwen.qwen3_moe_from_gguf,
    "smollm3": smollm3.from_gguf,
}


def plan_model(checkpoint: Checkpoint) -> ModelPlan:
    """Check the whole config and every tensor's shape. No matrix is read."""
    config, weights = PLANNERS[checkpoint.kind](checkpoint)
    weights.finish()
    return ModelPlan(config, weights.matrices, weights.vectors)


def _from_hugging_face(checkpoint: Checkpoint) -> tuple[DecoderConfig, Weights]:
    if has_tower(checkpoint.metadata):
        checkpoint = decoder_part(checkpoint)
    weights = Weights(checkpoint)
    return plan_hf(Metadata(checkpoint.metadata), weights), weights


def _from_gguf(checkpoint: Checkpoint) -> tuple[DecoderConfig, Weights]:
    weights = Weights(checkpoint)
    return plan_gguf(Metadata(checkpoint.metadata), weights), weights


PLANNERS: dict[Kind, Callable[[Checkpoint], tuple[DecoderConfig, Weights]]] = {
    "gguf": _from_gguf,
    "safetensors": _from_hugging_face,
}


def check_architecture(config: dict[str, Any]) -> None:
    """Refuse a config.json of no known family."""
    if not has_tower(config):
        _find(HF_FAMILIES, Metadata(config), "model_type")


def plan_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    """Take the decoder that a config.json, or its `text_config`, describes."""
    family = _find(HF_FAMILIES, settings, "model_type")
    settings.refuse("quantization_config")
    settings.refuse("per_layer_config", unless={})
    settings.refuse("is_causal", unless=True)
    for key in ("use_bidirectional_attention", "add_cross_attention", "is_encoder_decoder"):
        settings.refuse(key, unless=False)
    return family(settings, weights)


def plan_gguf(settings: Metadata, weights: Weights) -> DecoderConfig:
    architecture = settings.get("general.architecture")
    if architecture == "clip":
        raise ModelError("This is an mmproj file, the vision part of a model; give the text model's GGUF as the model.")
    if settings.get("general.type") == "adapter":
        raise ModelError("This is a LoRA adapter, not a model; merge it into its base model and give that.")
    if "prism.hadamard.version" in settings:
        raise ModelError("The model's weights need a Hadamard rotation, which Relume lacks; use a file without one.")
    return _find(GGUF_FAMILIES, settings, "general.architecture")(settings.under(f"{architecture}."), weights)


def _find(families: dict[str, Family], settings: Metadata, key: str) -> Family:
    name = settings.get(key)
    if not isinstance(name, str):
        raise settings.invalid(key, "the name of an architecture")
    if name not in families:
        raise ModelError(
            f"Relume does not run the {reprlib.repr(name)} architecture; use one of {', '.join(families)}."
        )
    return families[name]
