"""Joins the codes and scales of a quantised safetensors model, so that families see ordinary tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from relume.formats.files import quoted
from relume.formats.fp8 import join_fp8
from relume.formats.mxfp4 import join_mxfp4
from relume.formats.tensors import Entry, StoredTensor
from relume.types.errors import ModelError

_KEY = "quantization_config"

# Each removes the entries that it uses, and returns the tensors that it makes of them.
_JOINERS: dict[str, Callable[[dict[str, Entry], Mapping[str, Any]], list[StoredTensor]]] = {
    "fp8": join_fp8,
    "mxfp4": join_mxfp4,
}
METHODS = tuple(_JOINERS)


def read_quantization(config: Mapping[str, Any], model: str = "The model") -> Mapping[str, Any] | None:
    """How config.json says that its weights are quantised, if they are. A method that is not read is refused."""
    text = config.get("text_config")
    settings = config.get(_KEY) or (text.get(_KEY) if isinstance(text, dict) else None)
    match settings:
        case None if not isinstance(config.get("quantization"), dict):  # which is MLX's key
            return None
        case {"quant_method": "fp8", "expert_dtype": str(kind)} if kind != "fp8":
            how = f"with experts in {quoted(kind.upper())}"
        case {"quant_method": str(method)} if method in _JOINERS and isinstance(settings, dict):
            return settings
        case {"quant_method": str(method)}:
            how = f"with {quoted(method.upper())}"
        case {"load_in_4bit": True} | {"load_in_8bit": True}:
            how = "with 'BITSANDBYTES'"
        case _:
            how = "for another engine"
    raise ModelError(
        f"{model} is quantised {how}, which Relume does not read; "
        "use the original model, its FP8 release or a GGUF of it"
    )


def join_quantized(entries: dict[str, Entry], config: Mapping[str, Any]) -> list[StoredTensor]:
    """The tensors that are stored in parts. Those parts leave `entries`."""
    settings = read_quantization(config)
    return _JOINERS[settings["quant_method"]](entries, settings) if settings else []


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the joined tensors."""
    plain = {key: value for key, value in config.items() if key != _KEY}
    if isinstance(text := plain.get("text_config"), dict):
        plain["text_config"] = {key: value for key, value in text.items() if key != _KEY}
    return plain
