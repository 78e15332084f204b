"""Quantised GGUF files with no float model behind them: the blocks are random bytes with sane scales."""

import math
from collections.abc import Mapping
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

DEVIATION = 0.02  # of the weights, roughly
# Byte offsets and values of a block's F16 factors.
FACTORS = {Type.Q4_K: {0: 8e-5, 2: 6e-4}, Type.Q6_K: {208: 1.5e-5}, Type.Q8_0: {0: 2.7e-4}}
MXFP4_EXPONENT = 120

Tensors = Mapping[str, tuple[Type, tuple[int, ...]]]
rng = np.random.default_rng(0)


def q4_k_m_type(name: str, shape: tuple[int, ...], layers: int, tied: bool = False) -> Type:
    """As llama.cpp chooses for Q4_K_M. `name` lacks ".weight"."""
    if len(shape) == 1 or "ffn_gate_inp" in name:
        return Type.F32
    if "attn_v" in name or "ffn_down" in name:
        layer, eighth = int(name.split(".")[1]), layers // 8
        if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2:
            return Type.Q6_K
    if name == "per_layer_model_proj":
        return Type.F16
    return Type.Q6_K if name == "output" or (tied and name.endswith("token_embd")) else Type.Q4_K


def finish(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    """One tensor at a time is in memory."""
    for name, (kind, shape) in tensors.items():
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (kind, shape) in tensors.items():
        if kind in (Type.F32, Type.F16):
            values = rng.standard_normal(shape, np.float32) * DEVIATION + (len(shape) == 1 and "bias" not in name)
            writer.write_tensor_data(gguf.quantize(values, kind))
        else:
            writer.write_tensor_data(random_blocks(math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0], kind))
    writer.close()


def random_blocks(count: int, kind: Type, scale: float | None = None) -> np.ndarray:
    """`scale` is an IQ type's."""
    blocks = rng.integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    if kind is Type.MXFP4:
        blocks[:, 0] = MXFP4_EXPONENT
    elif kind is Type.IQ1_M:  # whose factor lies in the top nibbles of its last four words
        words, bits = blocks.view(np.uint16), np.float16(scale or iq_scale(kind)).view(np.uint16)
        words[:, -4:] = words[:, -4:] & 0x0FFF | (bits >> np.array([0, 4, 8, 12], np.uint16)) << 12
    else:
        for offset, factor in (FACTORS.get(kind) or {0: scale or iq_scale(kind)}).items():
            blocks[:, offset : offset + 2] = np.float16([factor]).view(np.uint8)
    return blocks


@cache
def iq_scale(kind: Type) -> float:
    return DEVIATION / gguf.dequantize(random_blocks(256, kind, 1.0), kind).std()
