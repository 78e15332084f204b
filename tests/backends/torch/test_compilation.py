import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from relume import ModelError
from relume.backends.ops import Attention

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module")
def built():
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_every_kernel_compiles_for_an_h100(built):
    on_tensor_cores = {"gemm", "attend"}
    others = {"gemv", "embed", "rms_norm", "rope", "gate", "store", "merge"}
    assert {kernel["name"] for kernel in built["every kernel"]} == on_tensor_cores | others
    for kernel in built["every kernel"]:
        assert kernel["bytes"] and kernel["shared"] <= kernel["limit"], kernel
        assert kernel["tensor_cores"] == (kernel["name"] in on_tensor_cores), kernel


def test_wide_heads_fit_in_the_shared_memory_of_the_smallest_cards(built):
    assert [kernel["capability"] for kernel in built["tightest"] if kernel["name"] == "attend"] == [86, 86, 89]
    assert [kernel for kernel in built["tightest"] if kernel["shared"] > 101_376] == []


def test_the_limit_is_that_of_the_card_in_use(monkeypatch):
    from relume.backends.torch.kernels.grids import shared_bytes

    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": [232_448, 166_912][index]})
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(utils=utils)))
    assert [shared_bytes.__wrapped__(torch.device("cuda", index)) for index in (0, 1)] == [232_448, 166_912]


def test_heads_that_no_tile_fits_are_refused():
    from relume.backends.torch.kernels.ops import TritonOps

    q, kv, first = torch.zeros(1, 128 * 512), torch.zeros(1, 512), torch.zeros(1, dtype=torch.int32)
    with pytest.raises(ModelError, match=r"shared memory; use \"TORCH:CUDA\""):
        TritonOps(False).full_attention(q, kv, kv, Attention(512, 1.0), first, first)
