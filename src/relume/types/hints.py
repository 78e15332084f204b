"""OpenVINO's properties that set nothing in Relume: those that are taken, and why the others are not."""

from collections.abc import Mapping
from typing import Any

from relume.types.errors import ConfigError
from relume.types.settings import brief, require

# These tune OpenVINO's own threads, files and logs, and cannot change an answer. Each has its values, if they are few.
HINTS: dict[str, tuple[str, ...]] = {
    "PERFORMANCE_HINT": ("LATENCY", "THROUGHPUT", "CUMULATIVE_THROUGHPUT"),
    "ATTENTION_BACKEND": ("PA", "SDPA"),
    "CACHE_MODE": ("OPTIMIZE_SIZE", "OPTIMIZE_SPEED"),
    "MODEL_PRIORITY": ("LOW", "MEDIUM", "HIGH", "DEFAULT"),
    "SCHEDULING_CORE_TYPE": ("ANY_CORE", "PCORE_ONLY", "ECORE_ONLY"),
    **dict.fromkeys(("PERFORMANCE_HINT_NUM_REQUESTS", "NUM_STREAMS", "ALLOW_AUTO_BATCHING", "TBB_PARTITIONER"), ()),
    **dict.fromkeys(("AFFINITY", "ENABLE_CPU_PINNING", "ENABLE_CPU_RESERVATION", "ENABLE_HYPER_THREADING"), ()),
    **dict.fromkeys(("MODEL_DISTRIBUTION_POLICY", "ENABLE_TENSOR_PARALLEL", "COMPILATION_NUM_THREADS"), ()),
    **dict.fromkeys(("ENABLE_MMAP", "ENABLE_WEIGHTLESS", "PERF_COUNT", "LOG_LEVEL"), ()),
    "ACTIVATIONS_SCALE_FACTOR": (),  # against overflow in F16, and activations are float32 here
}
_ROUNDING = (
    "Relume rounds activations to 8 bits, in groups of at most 32, before they meet quantised weights; "
    'leave it out. The device "TORCH:CPU" multiplies in float32'
)
_SAME_CACHE = "keys and values are stored alike; set only KV_CACHE_PRECISION"
_REFUSED = {
    **dict.fromkeys(("KEY_CACHE_PRECISION", "KEY_CACHE_GROUP_SIZE"), _SAME_CACHE),
    **dict.fromkeys(("VALUE_CACHE_PRECISION", "VALUE_CACHE_GROUP_SIZE"), _SAME_CACHE),
    "CACHE_ENCRYPTION_CALLBACKS": "the model cache is not encrypted; leave out both this and CACHE_DIR",
}
_INTEL_ONLY = ("NPU_", "NPUW_", "GPU_", "MAX_PROMPT_LEN", "MIN_RESPONSE_LEN", "GENERATE_HINT", "PREFILL_HINT")


def without_hints(properties: Mapping[str, Any]) -> dict[str, Any]:
    """The others, with plain values in place of those that `openvino.properties` wraps."""
    plain = {name: value.value if type(value).__name__ == "OVAny" else value for name, value in properties.items()}
    return {name: value for name, value in plain.items() if not _is_taken(name, value)}


def _is_taken(name: str, value: Any) -> bool:
    word = str(getattr(value, "name", value)).upper()  # of an enum, or of text
    if name in HINTS:
        choices = HINTS[name]
        require(not choices or word in choices, f"{name} must be {' or '.join(choices)}, not {brief(value)}")
    elif name == "EXECUTION_MODE_HINT":
        require(word == "PERFORMANCE", f"{name} cannot be {brief(word)}: {_ROUNDING}")
    elif name == "DYNAMIC_QUANTIZATION_GROUP_SIZE":  # smaller groups than were asked for only lose less
        is_met = word.isdecimal() and len(word) <= 20 and int(word) >= 32
        require(is_met, f"{name} cannot be {brief(value)}: {_ROUNDING}")
    elif name == "INFERENCE_PRECISION_HINT":  # these leave the choice open
        return (value.get_type_name() if hasattr(value, "get_type_name") else word.lower()) in ("dynamic", "undefined")
    elif name in _REFUSED:
        raise ConfigError(f"{name} is not supported: {_REFUSED[name]}")
    elif str(name).startswith(_INTEL_ONLY):
        raise ConfigError(
            f"{brief(name)} is for Intel's GPUs and NPUs, which Relume does not run on; "
            'leave it out, and use the device "CPU"'
        )
    else:
        return False
    return True
