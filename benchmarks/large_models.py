"""Make Q4_K_M files of large models' shapes: python benchmarks/large_models.py FOLDER

Run models.py on FOLDER first.
"""

import sys
from pathlib import Path

from models import QWEN_VOCABULARY_SIZE, add_vocabulary, start_decoder
from random_weights import finish, q4_k_m_type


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
    finish(writer, {f"{name}.weight": (q4_k_m_type(name, shape, layers), shape) for name, shape in shapes.items()})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(folder / "llama3.1-8b-shape-Q4_K_M.gguf", "llama", 32, 4096, 14336, 8, 128_256, experts=0)
    # Qwen3-30B-A3B with 8 of its 48 layers: the whole needs 18 GB.
    write(folder / "qwen3-moe-shape-Q4_K_M.gguf", "qwen3moe", 8, 2048, 768, 4, QWEN_VOCABULARY_SIZE, experts=128)
    write(folder / "moe256-shape-Q4_K_M.gguf", "qwen3moe", 8, 2048, 512, 4, QWEN_VOCABULARY_SIZE, experts=256)
