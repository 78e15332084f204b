"""Read a LoRA adapter: PEFT's safetensors with their config, or llama.cpp's GGUF."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from relume.formats.checkpoint import Checkpoint
from relume.formats.files import quoted
from relume.formats.tensors import StoredTensor, TensorType, to_float32
from relume.types.adapters import AdaptedModule
from relume.types.errors import ModelError

MAX_RANK = 4096
MERGE = "merge the adapter into its model with PEFT's merge_and_unload()"

_TENSOR = re.compile(r"(?P<module>.+?)\.(?:(?:weight\.)?lora_(?P<half>[ABab])(?:\.weight)?|alpha)")
_HALVES = {"a": "down", "b": "up", "": "alpha"}
# Settings that change what an adapter computes, or the model under it.
_LACKING_SETTINGS = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "replicated layers",
    "target_parameters": "LoRA on parameters, such as experts",
    "trainable_token_indices": "trained tokens",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the model's own weights
_LACKING_TENSORS = {"lora_magnitude_vector": "DoRA", "lora_embedding": "LoRA on embeddings", "bias": "biases"}

_Scale = Callable[[str, int], float]  # of a module with this name and rank


def read_peft(checkpoint: Checkpoint, settings: Mapping[str, Any] | None) -> dict[str, AdaptedModule]:
    """`settings` are adapter_config.json, if there is one."""
    return _modules(checkpoint, (lambda module, rank: 1.0) if settings is None else _peft_scale(settings))


def read_gguf_adapter(checkpoint: Checkpoint) -> dict[str, AdaptedModule]:
    keys = checkpoint.metadata
    if keys.get("general.type") != "adapter":
        raise ModelError("it is a model, not an adapter")
    if keys.get("adapter.type") != "lora":
        raise _lacking(f"the adapter type {quoted(keys.get('adapter.type'))}")
    if "adapter.alora.invocation_tokens" in keys:
        raise _lacking("activated LoRA")
    alpha = _number("adapter.lora.alpha", keys.get("adapter.lora.alpha", 0))
    return _modules(checkpoint, lambda module, rank: alpha / rank if alpha else 1.0)


def _peft_scale(settings: Mapping[str, Any]) -> _Scale:
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise _lacking(f"the peft_type {quoted(kind)}")
    for key, feature in _LACKING_SETTINGS.items():
        if settings.get(key):
            raise _lacking(f"{feature} ({key})")
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise _lacking(f"init_lora_weights={quoted(start)}, which changes the model's own weights")
    if not isinstance(by_pattern := settings.get("alpha_pattern") or {}, dict):
        raise ModelError(f"its alpha_pattern must be an object, not {quoted(by_pattern)}")
    try:
        alphas = [(re.compile(rf"(.*\.)?({key})"), _number(key, alpha)) for key, alpha in by_pattern.items()]
    except re.error as error:
        raise ModelError(f"its alpha_pattern has a key that is no regular expression: {error}") from None
    usual = _number("lora_alpha", settings.get("lora_alpha", 8))

    def scale(module: str, rank: int) -> float:
        """The tensors' shapes tell what `r` and `rank_pattern` would."""
        alpha = next((alpha for pattern, alpha in alphas if pattern.fullmatch(module)), usual)
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    return scale


def _modules(checkpoint: Checkpoint, scale: _Scale) -> dict[str, AdaptedModule]:
    for name, kind in checkpoint.other_tensors.items():
        raise ModelError(f"its tensor {quoted(name)} is empty or has the type {quoted(kind)}; save it in floats")
    if not any("lora_" in name for name in checkpoint.tensors):
        raise ModelError("it has no lora_A and lora_B tensors; give a LoRA adapter as PEFT saves it")
    found: defaultdict[str, dict[str, NDArray[np.float32]]] = defaultdict(dict)
    for name, tensor in checkpoint.tensors.items():
        if not (match := _TENSOR.fullmatch(name)):
            features = (feature for word, feature in _LACKING_TENSORS.items() if word in name)
            raise _lacking(f"{next(features, 'saved modules')} (tensor {quoted(name)})")
        found[match["module"].removeprefix("base_model.model.")][_HALVES[(match["half"] or "").lower()]] = _values(
            tensor
        )
    return {name: _module(name, tensors, scale) for name, tensors in found.items()}


def _module(name: str, tensors: Mapping[str, NDArray[np.float32]], scale: _Scale) -> AdaptedModule:
    down, up, alpha = map(tensors.get, _HALVES.values())
    if down is None or up is None:
        raise ModelError(f"its module {quoted(name)} lacks lora_{'A' if down is None else 'B'}; download it again")
    if down.ndim != 2 or up.ndim != 2:
        raise _lacking(f"LoRA on experts or convolutions ({quoted(name)})")
    if len(down) != up.shape[1] or (alpha is not None and alpha.size != 1):
        raise ModelError(f"the tensors of its module {quoted(name)} do not fit each other; download it again")
    if len(down) > MAX_RANK:
        raise ModelError(f"its module {quoted(name)} has rank {len(down)}, and the limit is {MAX_RANK}; {MERGE}")
    return AdaptedModule(down, up, scale(name, len(down)) if alpha is None else alpha.item() / len(down))


def _values(tensor: StoredTensor) -> NDArray[np.float32]:
    if tensor.type is TensorType.Q8_0:  # the one other type that llama.cpp's converter writes
        blocks = tensor.data.reshape(-1, tensor.type.block_bytes)
        values = blocks[:, 2:].view(np.int8).astype(np.float32) * blocks[:, :2].view(np.float16).astype(np.float32)
    elif tensor.type.is_float:
        values = to_float32(tensor.data, tensor.type)
    else:
        raise ModelError(f"its tensor {quoted(tensor.name)} is {tensor.type.name}; use F32, F16, BF16 or Q8_0")
    if not np.isfinite(values).all():
        raise ModelError(f"its tensor {quoted(tensor.name)} holds NaN or infinity; use another checkpoint")
    return values.reshape(tensor.shape)


def _number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not abs(value) < 1e30:
        raise ModelError(f"its {quoted(name)} must be a number, not {quoted(value)}")
    return float(value)


def _lacking(feature: str) -> ModelError:
    return ModelError(f"it uses {feature}, which Relume does not implement; {MERGE}")
