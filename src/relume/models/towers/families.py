"""Finds a tower's family, in a Hugging Face model or an mmproj file."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.checkpoint import Checkpoint, Kind
from relume.formats.rows import SourceRows
from relume.models.metadata import Metadata
from relume.models.multimodal import holds_own_tower, tower_part
from relume.models.towers import gemma3, gemma4, gemma4_unified, idefics3, llava, qwen2_vl, qwen3_5, qwen3_vl
from relume.models.towers.config import TowerConfig
from relume.models.towers.tower import Tower
from relume.models.weights import Weights
from relume.types.errors import ModelError

# By `TowerConfig.family`.
TOWERS: dict[str, type[Tower]] = {
    "gemma3": gemma3.Gemma3,
    "gemma4": gemma4.Gemma4,
    "gemma4_unified": gemma4_unified.Gemma4Unified,
    "idefics3": idefics3.Idefics3,
    "llava": llava.Llava,
    "qwen2_vl": qwen2_vl.Qwen2VL,
    "qwen3_5": qwen3_5.Qwen35,
    "qwen3_vl": qwen3_vl.Qwen3VL,
}

# By config.json's model_type.
HF_FAMILIES = {
    "gemma3": gemma3.from_hf,
    "gemma4": gemma4.from_hf,
    "gemma4_unified": gemma4_unified.from_hf,
    "idefics3": idefics3.from_hf,
    "llava": llava.from_hf,
    "qwen2_5_vl": qwen2_vl.from_hf,
    "qwen2_vl": qwen2_vl.from_hf,
    "qwen3_5": qwen3_5.from_hf,
    "qwen3_5_moe": qwen3_5.from_hf,
    "qwen3_vl": qwen3_vl.from_hf,
    "qwen3_vl_moe": qwen3_vl.from_hf,
    "qwen4": qwen3_5.from_hf,
    "qwen4_exp": qwen3_5.from_hf,
    "qwen4_moe": qwen3_5.from_hf,
    "smolvlm": idefics3.from_hf,
}

# By clip.projector_type, or by clip.vision.projector_type in a file that may also have audio weights.
GGUF_FAMILIES = {
    "gemma3": gemma3.from_gguf,
    "gemma4uv": gemma4_unified.from_gguf,
    "gemma4v": gemma4.from_gguf,
    "idefics3": idefics3.from_gguf,
    "mlp": llava.from_gguf,
    "qwen2.5vl_merger": qwen2_vl.from_gguf,
    "qwen2vl_merger": qwen2_vl.from_gguf,
    "qwen3vl_merger": qwen3_vl.from_gguf,
}


class UnsupportedTowerError(ModelError):
    """No other file would help: the model is fine, and runs on text."""


@dataclass(frozen=True, slots=True)
class TowerPlan:
    config: TowerConfig
    matrices: dict[str, list[SourceRows]]
    vectors: dict[str, NDArray[np.float32]]


def plan_tower(checkpoint: Checkpoint, image_settings: Mapping[str, Any]) -> TowerPlan:
    """As `plan_model`. `image_settings` are those of a Hugging Face model's image processor."""
    config, weights = PLANNERS[checkpoint.kind](checkpoint, image_settings)
    weights.finish()
    return TowerPlan(config, weights.matrices, weights.vectors)


def _from_hugging_face(checkpoint: Checkpoint, image_settings: Mapping[str, Any]) -> tuple[TowerConfig, Weights]:
    settings, weights = Metadata(checkpoint.metadata), Weights(tower_part(checkpoint))
    weights.discard("position_ids")
    return settings.choice("model_type", HF_FAMILIES)(settings, Metadata(image_settings), weights), weights


def _from_gguf(checkpoint: Checkpoint, image_settings: Mapping[str, Any]) -> tuple[TowerConfig, Weights]:
    keys, weights = Metadata(checkpoint.metadata), Weights(tower_part(checkpoint))
    architecture = keys.get("general.architecture")
    if holds_own_tower(checkpoint.metadata):
        own = keys.under(f"{architecture}.")
        read = gemma4.from_gguf if architecture == "gemma4" else qwen3_vl.from_ollama
        return read(own, weights), weights
    if architecture != "clip":
        raise ModelError("The file given as mmproj is not one; give the model's GGUF with mmproj in its name.")
    clip = keys.under("clip.")
    projector = clip.get("vision.projector_type", clip.get("projector_type", "mlp"))
    if not clip.flag("has_vision_encoder", not clip.flag("has_audio_encoder", False)):
        raise UnsupportedTowerError("The mmproj file has only audio weights, which Relume does not run; send text.")
    if not isinstance(projector, str) or projector not in GGUF_FAMILIES:
        raise UnsupportedTowerError(
            f"Relume does not run vision towers with the {reprlib.repr(projector)} projector, so send this model "
            f"text alone; it runs {', '.join(GGUF_FAMILIES)}."
        )
    return GGUF_FAMILIES[projector](clip, weights), weights


PLANNERS: dict[Kind, Callable[[Checkpoint, Mapping[str, Any]], tuple[TowerConfig, Weights]]] = {
    "gguf": _from_gguf,
    "safetensors": _from_hugging_face,
    "openvino": _from_hugging_face,
}
