"""16-bit products on a stand-in for a card: the CPU computes them, in the card's types and with PyTorch's refusals."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from relume.backends.backend import PackedRows
from relume.backends.torch.ops import TorchOps
from relume.backends.torch.weights import float_matrix
from relume.formats.tensors import TensorType
from tests.support.kernels import pack_matrix, random_rows

CARDS = {
    "V100": ("cuda", (7, 0)),
    "T4": ("cuda", (7, 5)),
    "A100": ("cuda", (8, 0)),
    "Apple": ("mps", None),
    "Intel": ("xpu", None),
}
ROUNDING = {torch.float32: 2**-20, torch.float16: 2**-10, torch.bfloat16: 2**-7}  # of inputs, weights and results


class Card(TorchFunctionMode):
    """Every tensor says that it is on the card. The rules for `out_dtype` are those of PyTorch's CUDABlas.cpp."""

    def __init__(self, kind, capability):
        super().__init__()
        self.device, self.capability = torch.device(kind, 0), capability

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = {name: "cpu" if name == "device" else value for name, value in (keywords or {}).items()}
        if function == torch.Tensor.device.__get__:
            return self.device
        if function == torch.Tensor.is_cuda.__get__:
            return self.device.type == "cuda"
        if keywords.pop("out_dtype", None):
            if self.device.type != "cuda":
                raise NotImplementedError("Could not run 'aten::mm.dtype' with arguments from this backend")
            if arguments[0].dtype == torch.bfloat16 and self.capability < (8, 0):
                raise RuntimeError("only supported for CUDA devices with compute capability 8.0 or higher")
            assert arguments[0].dtype == arguments[1].dtype
            arguments = [each.float() for each in arguments]
        return function(*arguments, **keywords)


@pytest.fixture(params=CARDS)
def card(request, monkeypatch):
    card = Card(*CARDS[request.param])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card.capability)
    return card


def weights_of(kind, rng, size=1.0):
    """64 rows of 256 as they are stored, and their values."""
    if not kind.is_float:
        return random_rows(rng, kind, 64, 256)
    values = torch.tensor(rng.standard_normal((64, 256)) * size)
    values = values.to(torch.float16 if kind is TensorType.F16 else torch.bfloat16)
    return values.view(torch.uint8).numpy(), values.double().numpy()


def inputs_of(rng):
    """Rows whose results pass F16's range, whose values do, that lie below it, with one outlier, and of zeros."""
    x = rng.standard_normal((6, 256), np.float32) * np.float32([1, 1e4, 1e9, 1e-9, 1, 0])[:, None]
    x[4, 7] = 3e5
    return x


def assert_product(result, x, weights, dtype):
    x = x.astype(np.float64)
    assert (np.abs(result - x @ weights.T) <= 3 * ROUNDING[dtype] * np.sqrt(x**2 @ weights.T**2)).all()


def on_card(card, kind, data):
    return float_matrix([PackedRows(kind, 64, 256, data.ravel())], card.device)


@pytest.mark.parametrize("kind", [TensorType.F16, TensorType.BF16, TensorType.Q4_0], ids=lambda kind: kind.name)
@pytest.mark.parametrize("captured", [False, True])
def test_every_product_runs_and_none_overflows(card, kind, captured, rng):
    (data, values), x, ops = weights_of(kind, rng), inputs_of(rng), TorchOps(captured)
    with card:
        matrix, rows = on_card(card, kind, data), torch.tensor(x)
        choices, _ = ops.route(torch.tensor([[4.0, 3, 2, 1]] * len(x)), 4, False)  # all experts, in their order
        results = [
            ops.linear(rows, matrix),
            ops.routed_linear(rows, matrix, choices),
            ops.head_linear(rows.repeat(1, 4), matrix, 4),
        ]
        assert ops.linear(rows[:0], matrix).shape == (0, 64)
    lacks_bf16 = card.capability and card.capability < (8, 0)
    assert matrix[0].dtype == (torch.float16 if kind is TensorType.F16 or lacks_bf16 else torch.bfloat16)
    for result in results:
        assert_product(result.numpy(), x, values, matrix[0].dtype)


@pytest.mark.parametrize(("kind", "size"), [(TensorType.BF16, 1e-9), (TensorType.BF16, 1e6), (TensorType.F16, 1e4)])
def test_weights_at_the_ends_of_f16s_range(card, kind, size, rng):
    (data, values), x = weights_of(kind, rng, size), inputs_of(rng)
    with card:
        result = TorchOps(False).linear(torch.tensor(x), matrix := on_card(card, kind, data))
    assert_product(result.numpy(), x, values, matrix[0].dtype)


def test_rows_whose_squares_vanish_give_next_to_nothing(card, rng):
    data, values = weights_of(TensorType.F16, rng)
    x = rng.standard_normal((24, 256), np.float32) * np.logspace(-21, -44, 24, dtype=np.float32)[:, None]
    with card:
        result = TorchOps(False).linear(torch.tensor(x), on_card(card, TensorType.F16, data))
    assert np.abs(result.numpy() - x @ values.T).max() < 1e-22


def test_the_kernels_f16_products_do_not_overflow(kernels, rng, monkeypatch):
    monkeypatch.setattr("relume.backends.torch.weights.held_as", lambda stored, device: stored)  # as on a card
    (data, values), x = weights_of(TensorType.F16, rng), inputs_of(rng)
    stack = pack_matrix(kernels, (TensorType.F16, data))
    result = kernels.run(lambda ops, x: ops.head_linear(x, stack, 4), [np.tile(x, 4)])
    assert_product(result, x, values, torch.float16)
