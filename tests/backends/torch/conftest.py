from importlib.util import find_spec

import numpy as np
import pytest
import torch

from relume.backends.devices import open_backend
from relume.backends.torch.backend import TorchBackend
from tests.support.accelerators import ON_CUDA, TORCH_DEVICE


@pytest.fixture
def plain():
    return open_backend("TORCH:CPU", 1)


@pytest.fixture
def backend():
    """The one under test."""
    return open_backend(TORCH_DEVICE, 1)


@pytest.fixture
def kernels(monkeypatch):
    """The Triton back end: on the GPU under test, or else in Triton's interpreter."""
    pytest.importorskip("triton")
    if ON_CUDA:
        return open_backend(TORCH_DEVICE)
    mend_interpreter(monkeypatch)
    return TorchBackend(torch.device("cpu"), 1, triton=True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def mend_interpreter(monkeypatch):
    """Triton 3.6's interpreter takes BF16 for integers in a dot, rounds it wrongly, and cannot loop on NumPy 2.4."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    cast, dot, patch_tensor = builder.cast_impl, builder.create_dot, interpreter._patch_lang_tensor

    def cast_by_torch(self, source, target):
        if source.dtype.scalar == tl.bfloat16:
            values = torch.tensor(source.data.view(np.int16)).view(torch.bfloat16).float().numpy()
            source = interpreter.TensorHandle(values, tl.float32)
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def widened_dot(self, a, b, *rest):
        return dot(self, cast_by_torch(self, a, tl.float32), cast_by_torch(self, b, tl.float32), *rest)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(builder, "cast_impl", cast_by_torch)
    monkeypatch.setattr(builder, "create_dot", widened_dot)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)


@pytest.fixture
def native():
    """The CPU back end. On a GPU's machine with no build, the plain ops, which CI holds to it, stand in."""
    if ON_CUDA and not find_spec("relume.backends.cpu._native"):
        return open_backend("TORCH:CPU", 1)
    pytest.importorskip("relume.backends.cpu._native")
    return open_backend("CPU", 1)
