"""The generation settings that a model comes with, spelt as in generation_config.json."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from relume.formats.checkpoint import Kind
from relume.sources.resolve import Source
from relume.types.errors import ModelError

# A GGUF does not say whether to sample, so its model stays greedy until the caller asks for sampling.
_GGUF_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_generation_defaults(source: Source, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`eos_token_id` is always a list."""
    defaults = READERS[source.kind](source, metadata)
    eos = defaults["eos_token_id"]
    ids = [] if eos is None else eos if isinstance(eos, list) else [eos]
    if not all(type(token) is int for token in ids):
        raise ModelError(f"The eos_token_id of {source.name} is {eos!r:.60}. Make it a token id or a list of them.")
    suppressed = defaults.get("suppress_tokens", [])
    if not (isinstance(suppressed, list) and all(type(token) is int and token >= 0 for token in suppressed)):
        raise ModelError(f"The suppress_tokens of {source.name} are {suppressed!r:.60}. Make them a list of token ids.")
    return defaults | {"eos_token_id": [token for token in ids if token >= 0]}


def with_stop_tokens(defaults: Mapping[str, Any], stop_token_ids: Iterable[int], vocab_size: int) -> dict[str, Any]:
    """Add the tokenizer's end-of-generation ids after the model's own, whose first is the end of sequence.

    An id that the model cannot produce, as is left when a vocabulary is cut down, would never end anything.
    """
    ids = [token for token in dict.fromkeys([*defaults["eos_token_id"], *sorted(stop_token_ids)]) if token < vocab_size]
    others = {key: value for key, value in defaults.items() if key != "eos_token_id"}
    return others | {"eos_token_id": ids} if ids else others


def _from_hugging_face(source: Source, config: Mapping[str, Any]) -> dict[str, Any]:
    """Files written for vLLM say "no limit" by a top_k of -1, and "greedy" by a temperature of 0."""
    defaults = {key: value for key, value in source.read_json("generation_config.json").items() if value is not None}
    defaults.setdefault("eos_token_id", config.get("eos_token_id"))
    if defaults.get("top_k") == -1:
        defaults["top_k"] = 0
    if defaults.get("temperature") == 0:
        defaults.update(do_sample=False, temperature=1.0)
    return defaults


def _from_gguf(source: Source, metadata: Mapping[str, Any]) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key, name in _GGUF_SAMPLING.items():
        value = metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and math.isfinite(value):
            # A float32 holds 0.7 as 0.699999988, and llama.cpp takes any top_k below 1 as none.
            defaults[name] = max(int(value), 0) if name == "top_k" else float(f"{value:.6g}")
    if (suppressed := metadata.get("tokenizer.ggml.suppress_tokens")) is not None:
        defaults["suppress_tokens"] = suppressed.tolist() if isinstance(suppressed, np.ndarray) else suppressed
    return defaults | {"eos_token_id": metadata.get("tokenizer.ggml.eos_token_id")}


READERS: dict[Kind, Callable[[Source, Mapping[str, Any]], dict[str, Any]]] = {
    "gguf": _from_gguf,
    "safetensors": _from_hugging_face,
    "openvino": _from_hugging_face,
}
