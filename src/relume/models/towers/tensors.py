"""How each format names a tower's tensors, and the taking of those outside its stack."""

from relume.models.conventions import Convention, Taker
from relume.models.towers.config import TowerConfig

MMPROJ = Convention(
    "v.blk.{}.",
    {
        "patch_embd": "v.patch_embd",
        "position_embd": "v.position_embd",
        "class_embd": "v.class_embd",
        "input_norm": "v.pre_ln",
        "attn_norm": "ln1",
        "attn_output": "attn_out",
        "ffn_norm": "ln2",
        "output_norm": "v.post_ln",
    },
    optional_biases=True,
)
# CLIP's and SigLIP's.
HF = Convention(
    "encoder.layers.{}.",
    {
        "patch_embd": "embeddings.patch_embedding",
        "position_embd": "embeddings.position_embedding",
        "class_embd": "embeddings.class_embedding",
        "input_norm": "pre_layrnorm",
        "attn_norm": "layer_norm1",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_output": "self_attn.out_proj",
        "ffn_norm": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
        "output_norm": "post_layernorm",
    },
    optional_biases=True,
)


def take_patches(config: TowerConfig, take: Taker, name: str, source: str, *frames: int) -> None:
    """A convolution whose stride is its size is a matrix over flattened patches. The first one taken gets the bias."""
    shape = config.width, 3, *frames, config.patch_size, config.patch_size
    take.keep_matrix(name, [take.weights.take_flattened(take.spell(source), config.width, *shape)])
    if take.has("patch_embd.bias"):
        take.keep_vector(name + ".bias", take.values("patch_embd.bias", config.width))


def take_positions(config: TowerConfig, take: Taker, extra: int = 0) -> None:
    count = (config.tile_size // config.patch_size) ** 2 + extra
    take.keep_matrix("positions", [take.rows("position_embd.weight", count, config.width)])


def take_siglip(config: TowerConfig, take: Taker) -> None:
    take_patches(config, take, "patches", "patch_embd.weight")
    take_positions(config, take)
    config.stack.take(take)
    config.norm.take(take, "output_norm", "output_norm")


def take_projector(take: Taker, columns: int, *sources: str) -> int:
    """A chain of matrices, whose sizes no key gives. Returns the width of what it makes."""
    for index, source in enumerate(sources):
        rows = take.height(source + ".weight")
        take.linear(f"projector.{index}", {source: rows}, columns)
        columns = rows
    return columns
