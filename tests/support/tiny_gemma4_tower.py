"""The configs and shapes of Gemma 4's tiny towers, and their tensors as llama.cpp's converter writes them."""

import re

import gguf

from tests.support.families.gemma4 import MIXTURE
from tests.support.tiny_sizes import FULL, SLIDING
from tests.support.tiny_tokenizer import VOCAB_SIZE

# What a picture's tokens see in the last layer changes no answer, so each kind of layer comes before it too.
_LAYERS = {"layer_types": [FULL, SLIDING, FULL]}
# Pictures get the padding token's per-layer embeddings, and Gemma's is token 0.
DECODERS = {
    "gemma4": ("gemma4_text", {"vocab_size_per_layer_input": VOCAB_SIZE + 16, "pad_token_id": 0}),
    "gemma4_26b": ("gemma4_text", MIXTURE | _LAYERS),
    "gemma4_unified": ("gemma4_unified_text", _LAYERS),
}
POSITIONS = 1120 * 3
BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def tower(family, vision, text_width):
    """E2B's has bounds, and the 26B's is standardised instead."""
    width, inner, small = vision["hidden_size"], vision["intermediate_size"], family == "gemma4"
    heads, at = vision["num_attention_heads"], "model.vision_tower."
    vision |= {"num_key_value_heads": heads, "head_dim": width // heads, "position_embedding_size": POSITIONS}
    vision |= {"use_clipped_linears": small, "standardize": not small}
    vision["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
    linears = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    linears |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer = {f"{name}.linear.weight": shape for name, shape in linears.items()}
    layer |= {f"{name}.{bound}": () for name in linears for bound in BOUNDS if small}
    layer |= {f"self_attn.{name}_norm.weight": (width // heads,) for name in "qk"}
    for place in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        layer[f"{place}_layernorm.weight"] = (width,)
    shapes = {
        at + "patch_embedder.input_proj.weight": (width, 3 * vision["patch_size"] ** 2),
        at + "patch_embedder.position_embedding_table": (2, POSITIONS, width),
        "model.embed_vision.embedding_projection.weight": (text_width, width),
    }
    for index in range(vision["num_hidden_layers"]):
        shapes |= {f"{at}encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {"vision_config": vision}, shapes | (
        {} if small else {at + "std_bias": (width,), at + "std_scale": (width,)}
    )


def projection(family, vision, text_width):
    patch, at = vision["patch_size"], "model.vision_embedder."
    values = 3 * (3 * patch) ** 2
    modules = {"patch_ln1": (values,), "patch_dense": (text_width, values)}
    modules |= {"patch_ln2": (text_width,), "pos_norm": (text_width,)}
    shapes = {f"{at}{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{at}{name}.bias": shape[:1] for name, shape in modules.items()}
    shapes[at + "pos_embedding"] = (1120, 2, text_width)
    shapes["model.embed_vision.embedding_projection.weight"] = (text_width, text_width)
    return {"vision_config": {"patch_size": patch, "mm_embed_dim": text_width, "output_proj_dims": text_width}}, shapes


def mmproj_tensors(tower, patch):
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 16)
    for name, values in tower.items():
        if "input_proj" in name:
            values = values.reshape(-1, patch, patch, 3).transpose(0, 3, 1, 2)
        elif "patch_dense.weight" in name or "patch_ln1" in name:
            values = values.reshape(*values.shape[:-1], -1, 3).swapaxes(-1, -2).reshape(values.shape)
        elif name.endswith("pos_embedding"):
            values = values.swapaxes(0, 1)
        if "vision_embedder" in name:  # newer than the gguf package
            name = name.removeprefix("model.vision_embedder.").replace("pos_embedding", "position_embd.weight")
            name = name.replace("pos_norm", "patch_ln3").replace("patch_dense", "patch_embd")
            yield "v." + name.replace("patch_ln", "patch_norm."), values
            continue
        name = re.sub(r"(?<=embedding_table)$", ".weight", name).replace(".linear.weight", ".weight")
        name = name.replace("model.vision_tower.encoder.", "vision_model.model.")
        suffixes = (".weight", *(f".{bound}" for bound in BOUNDS))
        yield table.get_name(name, try_suffixes=suffixes), values.reshape(values.shape or 1)
