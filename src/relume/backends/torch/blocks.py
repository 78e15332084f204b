"""Takes quantised blocks apart, into one form that holds every type without loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from relume.formats import codebooks
from relume.formats.tensors import TensorType

_NON_LINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the E2M1 values

# The types whose codes take more bits here than in the file.
WIDENED = frozenset(
    {TensorType.Q2_K, TensorType.Q3_K, TensorType.IQ4_NL, TensorType.IQ4_XS, TensorType.MXFP4, *codebooks.CODEBOOKS}
    | {TensorType.Q4_Z16, TensorType.Q4_Z64, TensorType.Q4_Z128}
)


class Blocks(NamedTuple):
    """A row a block: weight = scale * group_scale * (code - zero) + minimum * group_minimum, where those exist."""

    bits: int  # 4, 5, 6 or 8
    zero: int
    codes: Tensor  # uint8
    scales: Tensor  # a float a block
    minima: Tensor | None = None
    group_scales: Tensor | None = None  # an int8 for each equal part of a block
    group_minima: Tensor | None = None


def take_apart(data: Tensor, stored_as: TensorType) -> Blocks:
    if stored_as in codebooks.CODEBOOKS:
        return _from_codebook(data, stored_as)
    b = data.reshape(-1, stored_as.block_bytes)

    def half(at: int) -> Tensor:
        return b[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16)

    match stored_as:
        case TensorType.Q4_0:
            return Blocks(4, 8, _fields(b[:, 2:], 4, 16), half(0))
        case TensorType.Q4_1:
            return Blocks(4, 0, _fields(b[:, 4:], 4, 16), half(0), half(2))
        case TensorType.Q5_0:
            return Blocks(5, 16, _fields(b[:, 6:], 4, 16) | _fields(b[:, 2:6], 1, 1) << 4, half(0))
        case TensorType.Q5_1:
            return Blocks(5, 0, _fields(b[:, 8:], 4, 16) | _fields(b[:, 4:8], 1, 1) << 4, half(0), half(2))
        case TensorType.Q8_0:
            return Blocks(8, 128, b[:, 2:] ^ 128, half(0))
        case TensorType.Q2_K:
            factors = b[:, :16] & 15, b[:, :16] >> 4
            return Blocks(4, 0, _fields(b[:, 16:80], 2, 32), half(80), -half(82), *(f.char() for f in factors))
        case TensorType.Q3_K:
            codes = _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2
            scales = _fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4
            return Blocks(4, 4, codes, half(108), None, scales.char() - 32)
        case TensorType.Q4_K:
            return Blocks(4, 0, _fields(b[:, 16:], 4, 32), half(0), -half(2), *_six_bit_factors(b[:, 4:16]))
        case TensorType.Q5_K:
            codes = _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4
            return Blocks(5, 0, codes, half(0), -half(2), *_six_bit_factors(b[:, 4:16]))
        case TensorType.Q6_K:
            codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
            return Blocks(6, 32, codes, half(208), None, b[:, 192:208].view(torch.int8))
        case TensorType.IQ4_NL:
            return Blocks(8, 128, _look_up(_NON_LINEAR_LEVELS, b[:, 2:], 128), half(0))
        case TensorType.IQ4_XS:
            scales = _fields(b[:, 4:8], 4, 1) | _fields(b[:, 2:4], 2, 1) << 4
            return Blocks(8, 128, _look_up(_NON_LINEAR_LEVELS, b[:, 8:], 128), half(0), None, scales.char() - 32)
        case TensorType.MXFP4:
            return Blocks(5, 16, _look_up(_FLOAT4_LEVELS, b[:, 1:], 16), torch.exp2(b[:, :1].float() - 128))
        case TensorType.Q4_Z16:
            return Blocks(5, 16, _fields(b[:, 3:], 4, 8) + (16 - b[:, 2:3]), half(0))
        case TensorType.Q4_Z64 | TensorType.Q4_Z128:
            return Blocks(5, 16, _fields(b[:, 3:], 4, 16) + (16 - b[:, 2:3]), half(0))
        case TensorType.Q8_Z64:
            return Blocks(8, 128, b[:, 3:], half(0).float(), half(0).float() * (128 - b[:, 2:3].float()))
    raise ValueError(f"{stored_as.name} has no blocks")


def expand(blocks: Blocks) -> Tensor:
    """The weights as float32, a row a block."""

    def each_group(factor: Tensor, by_group: Tensor | None) -> Tensor:
        return (factor.float() if by_group is None else factor.float() * by_group).unsqueeze(2)

    scales = each_group(blocks.scales, blocks.group_scales)
    weights = torch.unflatten(blocks.codes.float() - blocks.zero, 1, (scales.shape[1], -1)) * scales
    if blocks.minima is not None:
        weights += each_group(blocks.minima, blocks.group_minima)
    return weights.flatten(1)


def _from_codebook(data: Tensor, stored_as: TensorType) -> Blocks:
    """Each weight's level becomes a code of its own, as wide as the largest needs."""
    codebook, blocks = codebooks.CODEBOOKS[stored_as], codebooks.take_apart(data.cpu().numpy(), stored_as)
    bits = next(bits for bits in (5, 6, 8) if max(codebook.levels) < 1 << bits - 1)
    zero = 1 << bits - 1
    codes, d, scales = (
        torch.from_numpy(field).to(data.device)
        for field in (codebooks.levels_of(blocks, codebook).view("u1") + zero, blocks.d.astype("f4"), blocks.scales)
    )
    return Blocks(bits, zero, codes, d * codebook.unit, None, 2 * scales.char() + 1)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields. Each `run` of bytes gives all its lowest fields, then all the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (torch.unflatten(data, 1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def _six_bit_factors(data: Tensor) -> tuple[Tensor, Tensor]:
    scales, minima, shared = torch.split(data, 4, dim=1)
    return (
        torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], dim=1).char(),
        torch.cat([minima & 63, shared >> 4 | minima >> 6 << 4], dim=1).char(),
    )


def _look_up(levels: tuple[int, ...], nibbles: Tensor, zero: int) -> Tensor:
    codes = torch.tensor([level + zero for level in levels], dtype=torch.uint8, device=nibbles.device)
    return codes[_fields(nibbles, 4, 16).int()]
