import numpy as np
import pytest

from relume.backends import memory
from relume.backends.cpu import _native
from relume.backends.cpu.backend import CpuBackend


@pytest.fixture(params=_native.instruction_sets())
def backend(request, monkeypatch):
    """Each instruction set that this CPU runs, with the arena and the KV pool full of NaN."""
    monkeypatch.setenv("RELUME_ISA", request.param)
    monkeypatch.setattr(memory, "reserve", lambda size: np.full(size, 0xFF, np.uint8))
    return CpuBackend(threads=2)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
