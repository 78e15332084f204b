"""Runs steps on meta tensors, with each launch replaced by compiling its kernel for a card. Prints what was built.

It is a program of its own because a process has either Triton's interpreter or its compiler.
With no argument it builds each kernel for an H100, and the tightest cases for smaller cards. `sweep 80 120` builds all
sizes for those compute capabilities, in a few minutes each, and fails if one does not fit.
"""

import json
import sys
from itertools import product
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend

from relume.backends.backend import PackedRows
from relume.backends.caches import KVGroup
from relume.backends.ops import Attention, Batch, LayerCache
from relume.backends.torch.kernels import linear
from relume.backends.torch.kernels import ops as kernel_ops
from relume.backends.torch.kernels.ops import TritonOps
from relume.backends.torch.storage import TorchKVCache
from relume.backends.torch.weights import Planes, Quantised, quantised_matrix
from relume.formats.tensors import TensorType

META = torch.device("meta")
# The most shared memory of a thread block, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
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

    paged_attention(Attention(128, 0.1), 4, 1, decoding=True)
    paged_attention(Attention(256, 0.1, 4096, 50.0), 4, 512, decoding=False)
    full_attention(72)


def paged_attention(attention, group, count, decoding):
    ops, head, column = TritonOps(True), attention.head_size, integers(count)
    logit_rows = integers(count if decoding else 1)
    batch = Batch(column, integers(count, 3), column, column, logit_rows, column, [integers(64)])
    cache = LayerCache(TorchKVCache(KVGroup(1, 8, head), 64, 32, META), 0, *batch.tables)
    ops.store_kv(floats(count, 8 * head), floats(count, 8 * head), batch, cache)
    ops.attend(floats(count, 8 * group * head), attention, batch, cache)


def full_attention(head):
    x = floats(1024, 16 * head)
    TritonOps(True).full_attention(x, x, x, Attention(head, 0.1), integers(1024), integers(1024))


def gemm(kind, count, experts=1):
    routes = (integers(count * experts).long(), integers(experts + 1)) if experts > 1 else None
    (run,) = matrix(TensorType[kind], experts * 1024, 4096)
    linear.gemm(floats(count * experts, 1024), floats(count * experts, 4096), run, routes=routes)


def sweep():
    launch_all()
    for head in (64, 72, 96, 128, 256, 512, 576):
        full_attention(head)
        for group, count, decoding in [(4, 1, True), (16, 256, True), (4, 512, False)]:
            paged_attention(Attention(head, 0.1), group, count, decoding)
    for head, group in [(64, 71), (128, 48), (256, 32), (512, 32)]:
        paged_attention(Attention(head, 0.1), group, 512, decoding=False)
    for kind, count, experts in product(["F32", "F16", "Q8_0", "Q5_K"], [16, 32, 64, 128], [1, 8]):
        gemm(kind, count, experts)


def build(capability, launch, *arguments):
    """The facts of the kernels that `launch` uses."""
    limit = SHARED_KIB[capability] * 1024
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,  # Triton keeps a target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    linear.shared_bytes = kernel_ops.shared_bytes = lambda device: limit
    built.clear()
    launch(*arguments)
    return [
        {
            "name": kernel.name,
            "capability": capability,
            "bytes": len(kernel.asm["cubin"]),
            "shared": kernel.metadata.shared,
            "limit": limit,
            "tensor_memory": kernel.metadata.tmem_size or 0,
            "tensor_cores": "mma" in kernel.asm["ptx"],
        }
        for kernel in built.values()
    ]


def leave_out_the_assembler():
    """It takes half of the time, and shared memory is laid out before it. Such kernels get a cache key of their own."""
    CUDABackend.make_cubin, own_hash = lambda *arguments: b"", CUDABackend.hash
    CUDABackend.hash = lambda backend: own_hash(backend) + "-unassembled"


if __name__ == "__main__":
    triton.JITFunction.__getitem__ = compile_instead
    if sys.argv[1:2] == ["sweep"]:
        for capability in map(int, sys.argv[2:]):
            facts = build(capability, sweep)
            print(len(facts), "kernels; the largest:", max(facts, key=lambda kernel: kernel["shared"]), flush=True)
            assert all(kernel["shared"] <= kernel["limit"] and kernel["tensor_memory"] <= 512 for kernel in facts)
    else:
        every_kernel = build(90, launch_all)
        leave_out_the_assembler()
        tightest = build(86, paged_attention, Attention(512, 0.1), 8, 512, False) + build(86, full_attention, 512)
        tightest += build(89, full_attention, 256) + build(89, gemm, "F16", 128)
        print(json.dumps({"every kernel": every_kernel, "tightest": tightest}))
