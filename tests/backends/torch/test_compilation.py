import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

H100_SHARED_BYTES = 227 * 1024


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_every_kernel_compiles_for_an_h100():
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    built = json.loads(done.stdout)
    on_tensor_cores = {"gemm", "attend"}
    others = {"gemv", "embed", "rms_norm", "rope", "gate", "store", "merge"}
    assert {kernel["name"] for kernel in built} == on_tensor_cores | others
    for kernel in built:
        assert kernel["bytes"] and kernel["shared"] <= H100_SHARED_BYTES, kernel
        assert kernel["tensor_cores"] == (kernel["name"] in on_tensor_cores), kernel
