"""Finds a checkpoint's family. A family reads the config, takes the weights and returns the config."""

import pkgutil
import reprlib
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import Any, TypeAlias

from relume.formats.checkpoint import Checkpoint, Kind
from relume.models.decoder import DecoderConfig
from relume.models.drafting import OnlyAHeadError
from relume.models.metadata import Metadata
from relume.models.multimodal import DECODERS, decoder_part, wraps_decoder
from relume.models.plan import HeadFamily, HeadPlan, ModelPlan
from relume.models.weights import Weights
from relume.types.errors import ModelError

Family: TypeAlias = Callable[[Metadata, Weights], DecoderConfig]

_ONLY_A_HEAD = "This only drafts tokens for a larger model; run that, with this as its draft model (--draft-model)."


def _gather(table: str) -> dict[str, Any]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return dict(sorted(entry for module in modules for entry in getattr(module, table, {}).items()))


# Each file of this folder ends with the names that it reads.
HF_FAMILIES: dict[str, Family] = _gather("MODEL_TYPES")  # by config.json's model_type
GGUF_FAMILIES: dict[str, Family] = _gather("ARCHITECTURES")  # by general.architecture
HEAD_FAMILIES: dict[str, HeadFamily] = _gather("HEADS")  # by either

# The model types whose exports have been compared with OpenVINO's own results. The exporter rewrites models as it
# likes, so no other is trusted.
EXPORTED = (
    *("gemma2", "gemma3_text", "gpt2", "gpt_oss", "granite", "granitemoehybrid", "lfm2", "llama", "ministral3"),
    *("mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "smollm3"),
    *("gemma4_text", "gemma4_unified_text", "lfm2_moe", "nemotron_h"),
)
# These have been compared with the models that they were exported from.
EXPORTED_WITH_TOWERS = (
    *("gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "smolvlm"),
    *("gemma4", "gemma4_unified"),
)
EXPORTED_FOR_TEXT = ("mistral3",)  # Relume runs the decoder, and not the tower


def plan_model(checkpoint: Checkpoint) -> ModelPlan:
    """Check the whole config and every tensor's shape. No matrix is read."""
    if is_head_alone(checkpoint):
        raise OnlyAHeadError(_ONLY_A_HEAD)
    config, weights = PLANNERS[checkpoint.kind](checkpoint)
    weights.finish()
    return ModelPlan(config, weights.matrices, weights.vectors)


def takes_head(decoder: DecoderConfig) -> bool:
    return any(decoder.architecture in family.decoders for family in HEAD_FAMILIES.values())


def holds_head(checkpoint: Checkpoint) -> bool:
    family, settings, weights = _head_family(checkpoint)
    return family is not None and family.is_present(settings, weights)


def is_head_alone(checkpoint: Checkpoint) -> bool:
    family, settings, weights = _head_family(checkpoint)
    return family is not None and family.is_alone(settings, weights)


def plan_head(checkpoint: Checkpoint, decoder: DecoderConfig) -> HeadPlan:
    family, settings, weights = _head_family(checkpoint)
    if not (family and family.is_present(settings, weights)):
        raise ModelError("It holds no draft head that Relume runs.")
    if decoder.architecture not in family.decoders:
        raise ModelError(f"Its head is for {' or '.join(family.decoders)}, and the model is a {decoder.architecture}.")
    head = family.take(settings, weights, decoder)
    weights.finish()
    return HeadPlan(head, weights.matrices, weights.vectors)


def _head_family(checkpoint: Checkpoint) -> tuple[HeadFamily | None, Metadata, Weights]:
    if checkpoint.kind == "gguf":
        name = str(checkpoint.metadata.get("general.architecture"))
        return HEAD_FAMILIES.get(name), Metadata(checkpoint.metadata).under(f"{name}."), Weights(checkpoint)
    if wraps_decoder(checkpoint.metadata):
        checkpoint = decoder_part(checkpoint)
    name = str(checkpoint.metadata.get("model_type"))
    return HEAD_FAMILIES.get(name), Metadata(checkpoint.metadata), Weights(checkpoint)


def _from_hugging_face(checkpoint: Checkpoint) -> tuple[DecoderConfig, Weights]:
    if wraps_decoder(checkpoint.metadata):
        checkpoint = decoder_part(checkpoint)
    weights = Weights(checkpoint)
    return plan_hf(Metadata(checkpoint.metadata), weights), weights


def _from_export(checkpoint: Checkpoint) -> tuple[DecoderConfig, Weights]:
    check_export(checkpoint.metadata)
    config, weights = _from_hugging_face(checkpoint)
    return replace(config, rescaled=checkpoint.rescaled), weights


def _from_gguf(checkpoint: Checkpoint) -> tuple[DecoderConfig, Weights]:
    weights = Weights(checkpoint)
    return plan_gguf(Metadata(checkpoint.metadata), weights), weights


PLANNERS: dict[Kind, Callable[[Checkpoint], tuple[DecoderConfig, Weights]]] = {
    "gguf": _from_gguf,
    "safetensors": _from_hugging_face,
    "openvino": _from_export,
}


def check_architecture(config: dict[str, Any]) -> None:
    """Refuse a config.json of no known family."""
    if str(config.get("model_type")) in HEAD_FAMILIES.keys() - HF_FAMILIES.keys():
        raise OnlyAHeadError(_ONLY_A_HEAD)
    if not wraps_decoder(config):
        _find(HF_FAMILIES, Metadata(config), "model_type")


def check_export(config: dict[str, Any]) -> None:
    """As `check_architecture`, for an exported model."""
    check_architecture(config)
    kind = config["model_type"]
    if kind in ("idefics3", "llava", "smolvlm", *EXPORTED_FOR_TEXT):  # any text model may be behind the tower
        kind = Metadata(config).section("text_config").get("model_type", DECODERS[kind]["model_type"])
    if kind not in (*EXPORTED, *EXPORTED_WITH_TOWERS):
        raise ModelError(
            f"Relume does not read OpenVINO exports of the {kind!r:.60} architecture; "
            "use the original model or a GGUF of it."
        )


# For the formats that have a config.json.
CONFIG_CHECKS: dict[Kind, Callable[[dict[str, Any]], None]] = {
    "safetensors": check_architecture,
    "openvino": check_export,
}


def plan_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    """Take the decoder that a config.json, or its `text_config`, describes."""
    family = _find(HF_FAMILIES, settings, "model_type")
    settings.refuse("quantization_config")
    settings.refuse("is_causal", unless=True)
    if not settings.get("model_type").startswith("gemma4"):  # which reads these two
        settings.refuse("per_layer_config", unless={})
        settings.refuse("use_bidirectional_attention", unless=False)
    for key in ("add_cross_attention", "is_encoder_decoder"):
        settings.refuse(key, unless=False)
    return family(settings, weights)


def plan_gguf(settings: Metadata, weights: Weights) -> DecoderConfig:
    architecture = settings.get("general.architecture")
    if architecture == "clip":
        raise ModelError("This is an mmproj file, the vision part of a model; give the text model's GGUF as the model.")
    if settings.get("general.type") == "adapter":
        raise ModelError("This is a LoRA adapter, not a model; run its base model, with this as an adapter (--lora).")
    if "prism.hadamard.version" in settings:
        raise ModelError("The model's weights need a Hadamard rotation, which Relume lacks; use a file without one.")
    return _find(GGUF_FAMILIES, settings, "general.architecture")(settings.under(f"{architecture}."), weights)


def _find(families: dict[str, Family], settings: Metadata, key: str) -> Family:
    name = settings.get(key)
    if not isinstance(name, str):
        raise settings.invalid(key, "the name of an architecture")
    if name not in families:
        raise ModelError(
            f"Relume does not run the {reprlib.repr(name)} architecture; use one of those that `relume models` lists."
        )
    return families[name]
