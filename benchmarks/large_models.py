"""Make Q4_K_M files of large models' shapes: python benchmarks/large_models.py FOLDER

The blocks are random bytes with sane scales, so no float model is needed. Run models.py on FOLDER first.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from models import QWEN_VOCABULARY_SIZE, add_vocabulary, start_decoder

# Byte offsets and values of a block's F16 factors, which give weights a deviation of about 0.02.
FACTORS = {Type.Q4_K: {0: 8e-5, 2: 6e-4}, Type.Q6_K: {208: 1.5e-5}}
rng = np.random.default_rng(0)


def tensor_type(name: str, shape: tuple[int, ...], layers: int) -> Type:
    """As llama.cpp chooses for Q4_K_M."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return Type.F32
    if "attn_v" in name or "ffn_down" in name:
        layer, eighth = int(name.split(".")[1]), layers // 8
        if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    return Type.Q6_K if name == "output" else Type.Q4_K


def random_tensor(shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if kind is Type.F32:
        return rng.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    for offset, factor in FACTORS[kind].items():
        blocks[:, offset : offset + 2] = np.float16([factor]).view(np.uint8)
    return blocks


def write(path: Path, arch: str, layers: int, width: int, ffn: int, kv_heads: int, words: int, experts: int) -> None:
    heads, head = 32, 128
    writer = start_decoder(path, arch, layers, width, ffn, heads, kv_heads, head)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(5e5)
    add_vocabulary(writer, path.with_name("SmolLM2-360M-Instruct"), words)
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, heads * head)}
    layer |= {"attn_q": (heads * head, width), "attn_k": (kv_heads * head, width), "attn_v": (kv_heads * head, width)}
    feed_forward = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(8)
        writer.add_expert_feed_forward_length(ffn)
        feed_forward = {f"{name}_exps": (experts, *shape) for name, shape in feed_forward.items()}
        layer |= {"ffn_gate_inp": (experts, width), "attn_q_norm": (head,), "attn_k_norm": (head,)}
    shapes = {"token_embd": (words, width), "output_norm": (width,), "output": (words, width)}
    shapes |= {
        f"blk.{index}.{name}": shape for index in range(layers) for name, shape in (layer | feed_forward).items()
    }

    types = {name: tensor_type(name, shape, layers) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        size = int(np.prod(gguf.quant_shape_to_byte_shape(shape, types[name])))
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        writer.write_tensor_data(random_tensor(shape, types[name]))
    writer.close()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "llama3.1-8b-shape-Q4_K_M.gguf", "llama", 32, 4096, 14336, 8, 128_256, experts=0)
    # Qwen3-30B-A3B with 8 of its 48 layers: the whole needs 18 GB.
    write(folder / "qwen3-moe-shape-Q4_K_M.gguf", "qwen3moe", 8, 2048, 768, 4, QWEN_VOCABULARY_SIZE, experts=128)
    write(folder / "moe256-shape-Q4_K_M.gguf", "qwen3moe", 8, 2048, 512, 4, QWEN_VOCABULARY_SIZE, experts=256)
