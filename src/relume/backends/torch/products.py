"""Products with float weights, in a type that the device has and with no overflow of F16."""

import torch
from torch import Tensor

from relume.backends.torch.device import has_bf16

# Before a row of activations is rounded to F16, it is scaled to this length. No result then passes this times the
# length of a row of weights, and small values stay far from F16's smallest.
_ROW_LENGTH = 16.0
_SHORTEST_ROW = 1e-18  # a shorter one's squares may vanish in float32, so that its length seems to be 0
_LONGEST_WEIGHTS = 4000.0  # 65,504 / _ROW_LENGTH, less room for rounding
_SHORTEST_WEIGHTS = 2.0**-8  # the values and results of a matrix with no longer row would lose their digits


def held_as(stored: torch.dtype, device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if stored == torch.bfloat16 and not has_bf16(device) else stored


def suits_f16(longest_row: float) -> bool:
    return _SHORTEST_WEIGHTS <= longest_row <= _LONGEST_WEIGHTS


def rounded(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The rows in `dtype`, and for F16 the factor by which each row's results must be multiplied."""
    if dtype != torch.float16:
        return x.to(dtype), None
    factors = torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_(min=_SHORTEST_ROW).div_(_ROW_LENGTH)
    return (x / factors).half(), factors


def multiply(x: Tensor, weights: Tensor) -> Tensor:
    """`x @ weights.mT` as float32, of two matrices or two stacks of them."""
    inputs, factors = rounded(x, weights.dtype)
    product = torch.mm if x.dim() == 2 else torch.bmm
    if x.numel() and _gives_float32(weights):
        out = product(inputs, weights.mT, out_dtype=torch.float32)
    else:
        out = product(inputs, weights.mT).float()
    return out if factors is None else out.mul_(factors)


def _gives_float32(weights: Tensor) -> bool:
    """Of a 16-bit product. Only CUDA has `out_dtype`, and refuses it for BF16 on a card that merely emulates that."""
    kind = weights.dtype
    return weights.is_cuda and (kind == torch.float16 or (kind == torch.bfloat16 and has_bf16(weights.device)))
