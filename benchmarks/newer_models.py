"""Make files with random weights for the races of Gemma 4, gpt-oss and the IQ types: python newer_models.py FOLDER

They take 9 GB.
"""

import sys
from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType as Type
from models import add_vocabulary, download, start_decoder
from random_weights import Tensors, finish, q4_k_m_type

IQ_TYPES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M")


def typed(shapes: Mapping[str, tuple[int, ...]], matrices: Type) -> Tensors:
    return {f"{name}.weight": (matrices if len(shape) > 1 else Type.F32, shape) for name, shape in shapes.items()}


def write_gemma4_e2b(path: Path, vocabulary: Path) -> None:
    layers, sharing, width, heads, own, tokens = 35, 20, 1536, 8, 256, 262_144
    sliding = [index % 5 != 4 for index in range(layers)]
    ffn = [6144] * (layers - sharing) + [12288] * sharing
    writer = start_decoder(path, "gemma4", layers, width, ffn, heads, 1, 512, context=131_072)
    for key in ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"):
        writer.add_uint32(f"gemma4.{key}", 256)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_rope_freq_base_swa(1e4)
    writer.add_sliding_window(512)
    writer.add_sliding_window_pattern(sliding)
    writer.add_shared_kv_layers(sharing)
    writer.add_embedding_length_per_layer_input(own)
    writer.add_final_logit_softcapping(30.0)
    add_vocabulary(writer, vocabulary, tokens)

    shapes = {"token_embd": (tokens, width), "output_norm": (width,), "rope_freqs": (256,)}
    shapes |= {"per_layer_token_embd": (tokens, layers * own), "per_layer_model_proj": (layers * own, width)}
    shapes |= {"per_layer_proj_norm": (own,)}
    for index, (slides, inner) in enumerate(zip(sliding, ffn, strict=True)):
        head = 256 if slides else 512
        layer = {f"{name}_norm": (width,) for name in ("attn", "post_attention", "ffn", "post_ffw", "post")}
        layer |= {"attn_q": (heads * head, width), "attn_q_norm": (head,), "attn_output": (width, heads * head)}
        if index < layers - sharing:
            layer |= {"attn_k": (head, width), "attn_v": (head, width), "attn_k_norm": (head,)}
        layer |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
        layer |= {"inp_gate": (own, width), "proj": (width, own), "layer_output_scale": (1,)}
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    types = {name: q4_k_m_type(name, shape, layers, tied=True) for name, shape in shapes.items()}
    finish(writer, {f"{name}.weight": (types[name], shape) for name, shape in shapes.items()})


def write_gpt_oss(path: Path, vocabulary: Path) -> None:
    """A third of gpt-oss-20b's layers, in the types of its usual GGUF: MXFP4 experts, and Q8_0 elsewhere."""
    layers, width, heads, kv_heads, head, experts, tokens = 8, 2880, 64, 8, 64, 32, 201_088
    writer = start_decoder(path, "gpt-oss", layers, width, width, heads, kv_heads, head, context=131_072)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150_000.0)
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(32.0)
    writer.add_rope_scaling_orig_ctx_len(4096)
    writer.add_sliding_window(128)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(4)
    writer.add_expert_feed_forward_length(width)
    add_vocabulary(writer, vocabulary, tokens)

    q, kv = heads * head, kv_heads * head
    matrices = {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
    layer = typed(matrices | {"attn_norm": (width,), "post_attention_norm": (width,)}, Type.Q8_0)
    layer |= typed({"ffn_gate_inp": (experts, width)}, Type.F32)
    layer |= typed({f"ffn_{role}_exps": (experts, width, width) for role in ("gate", "up", "down")}, Type.MXFP4)
    with_bias = {name: shape for name, (_, shape) in layer.items() if len(shape) > 1}
    layer |= {name.replace("weight", "bias"): (Type.F32, shape[:-1]) for name, shape in with_bias.items()}
    layer["attn_sinks.weight"] = Type.F32, (heads,)
    tensors = typed({"token_embd": (tokens, width), "output": (tokens, width), "output_norm": (width,)}, Type.Q8_0)
    finish(writer, tensors | {f"blk.{index}.{name}": each for index in range(layers) for name, each in layer.items()})


def write_iq(path: Path, vocabulary: Path, kind: Type) -> None:
    """Half of Llama 3.2 1B's layers, with every matrix in one type."""
    layers, width, ffn, heads, kv_heads, head = 8, 2048, 8192, 32, 8, 64
    writer = start_decoder(path, "llama", layers, width, ffn, heads, kv_heads, head)
    writer.add_layer_norm_rms_eps(1e-5)
    add_vocabulary(writer, vocabulary)
    layer = {"attn_q": (width, width), "attn_k": (kv_heads * head, width), "attn_v": (kv_heads * head, width)}
    layer |= {"attn_output": (width, width), "attn_norm": (width,), "ffn_norm": (width,)}
    layer |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    shapes = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    finish(writer, typed(shapes | {"token_embd": (49_152, width), "output_norm": (width,)}, kind))


def main(folder: Path) -> None:
    vocabulary = download("SmolLM2-135M-Instruct", folder)
    for name in IQ_TYPES:
        write_iq(folder / f"llama-shape-{name}.gguf", vocabulary, Type[name])
    write_gpt_oss(folder / "gpt-oss-20b-shape-MXFP4.gguf", vocabulary)
    write_gemma4_e2b(folder / "gemma4-e2b-shape-Q4_K_M.gguf", vocabulary)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
