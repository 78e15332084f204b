"""Ministral 3, whose tensors are Llama's."""

from tests.support.tiny_sizes import ORIGINAL_CONTEXT, SIZES

ROPE = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 5000.0,
    "factor": 4.0,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
CONFIGS = {"ministral3": {**SIZES, "head_dim": 32, "rope_parameters": ROPE}}
MISTAKES = [
    ("ministral3", {"rope_parameters": {**ROPE, "llama_4_scaling_beta": 0.2}}),
    ("ministral3", {"rope_parameters": {**ROPE, "mscale_all_dim": 0}}),
]


def tensors(config, random):
    from tests.support.tiny_models import llama_like_shapes

    return ((name, random(name, *shape)) for name, shape in llama_like_shapes(config))


def to_gguf(model):
    from tests.support.tiny_gguf import llama_like_gguf

    rope = model.config["rope_parameters"]
    as_llama = {"model_type": "llama", "rope_scaling": rope, "rope_theta": rope["rope_theta"]}
    file = llama_like_gguf(type(model)(model.config | as_llama, model.tensors))
    file.architecture = "mistral3"
    file.keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    file.keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    return file
