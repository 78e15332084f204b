"""Runs steps on meta tensors, with each launch replaced by compiling its kernel for an H100. Prints what was built.

It is a program of its own because a process has either Triton's interpreter or its compiler.
"""

import json
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from relume.backends.backend import PackedRows
from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Batch, LayerCache
from relume.backends.torch.kernels.ops import TritonOps
from relume.backends.torch.storage import TorchKVCache
from relume.backends.torch.weights import Planes, Quantised, quantised_matrix
from relume.formats.tensors import TensorType

META = torch.device("meta")
built = {}


def compile_instead(kernel, grid):
    def launch(*arguments, **options):
        assert len(grid) <= 3 and all(size < 2**16 for size in grid[1:])
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        built[compiled.hash] = compiled

    return launch


def floats(*shape):
    return torch.empty(shape, device=META)


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32, device=META)


def matrix(kind, rows, columns):
    """One real panel gives the planes' types and lengths."""
    part = PackedRows(kind, 16, columns, np.zeros(16 * kind.row_bytes(columns), np.uint8))
    (run,) = quantised_matrix([part], META)
    if kind.is_float:
        return [run.new_empty(rows, columns)]
    planes = (None if plane is None else plane.new_empty(rows // 16, *plane.shape[1:]) for plane in run.planes)
    return [Quantised(Planes._make(planes), run.zero, (rows, columns))]


def launch_all():
    """With the shapes of Llama 3.1 8B, Qwen3 30B's experts, Gemma 2 and SigLIP."""
    ops = TritonOps(True)
    for name, counts in {"BF16": [1], "Q4_0": [1, 8, 512], "Q8_0": [1], "Q4_K": [1, 8], "Q6_K": [1, 8]}.items():
        weights = matrix(TensorType[name], 6144, 4096)
        for count in counts:
            ops.linear(floats(count, 4096), weights, floats(6144) if count == 8 else None)
    ops.embed(matrix(TensorType.Q5_K, 128256, 4096), integers(8))
    for kind, count in ((TensorType.Q5_1, 1), (TensorType.Q4_0, 64), (TensorType.BF16, 64)):
        stack = matrix(kind, 128 * 768, 768)
        choices, _ = ops.route(floats(count, 128), 8, True)
        outputs = ops.routed_linear(floats(count, 768), stack, choices)
        ops.routed_linear(ops.activate(outputs, "silu", outputs), stack, choices)

    x = floats(8, 4096)
    for size in (4096, 128):
        ops.rms_norm(x, floats(size), 1e-5)
    ops.rope(x, floats(8, 128), 128)
    for activation in ("gelu", "gelu_tanh", "quick_gelu", "sigmoid"):
        ops.activate(x, activation, x)

    for attention, count, wanted in ((Attention(128, 0.1), 1, 1), (Attention(256, 0.1, 4096, 50.0), 512, 1)):
        cache = TorchKVCache(KVGroup(1, 8, attention.head_size), 64, 32, META)
        column = integers(count)
        batch = Batch(column, integers(count, 3), column, column, integers(wanted), column, [integers(64)])
        kv = floats(count, 8 * attention.head_size)
        ops.store_kv(kv, kv, batch, LayerCache(cache, 0, *batch.tables))
        ops.attend(floats(count, 32 * attention.head_size), attention, batch, LayerCache(cache, 0, *batch.tables))
    x = floats(1024, 16 * 72)
    ops.full_attention(x, x, x, Attention(72, 0.1), integers(1024), integers(1024))


def target_an_h100():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_instead


if __name__ == "__main__":
    target_an_h100()
    launch_all()
    facts = [
        {
            "name": kernel.name,
            "bytes": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        for kernel in built.values()
    ]
    print(json.dumps(facts))
