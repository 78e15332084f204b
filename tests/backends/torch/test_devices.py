import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import relume
from relume import ConfigError, RelumeError
from relume.backends.caches import KVGroup
from relume.backends.devices import open_backend
from relume.backends.torch.device import find_device
from relume.backends.torch.products import held_as
from relume.engine.cache.sizing import GIB


@pytest.fixture
def two_cards(monkeypatch):
    """As much of `torch.cuda` as opening a device asks for."""
    facts = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_name": lambda index: ["New", "Old"][index],
        "get_device_capability": lambda device: [(9, 0), (7, 5)][device.index],
        "mem_get_info": lambda index: (5 * GIB, 80 * GIB),
        "empty_cache": lambda: None,
    }
    for name, function in facts.items():
        monkeypatch.setattr(torch.cuda, name, function)


@pytest.mark.parametrize("name", ["CUDA", "gpu", "cuda:0", "GPU.0"])
def test_names_of_a_card(two_cards, name):
    pytest.importorskip("triton")
    backend = open_backend(name)
    assert backend.describe() == f"CUDA:0 New (PyTorch {torch.__version__}, Triton)"
    assert backend.free_memory() == 5 * GIB


def test_a_card_that_the_kernels_cannot_run_on(two_cards, monkeypatch):
    pytest.importorskip("triton")
    with pytest.raises(ConfigError, match=r"CUDA:1 Old is older .* \"TORCH:CUDA\""):
        open_backend("CUDA:1")
    assert open_backend("TORCH:CUDA:1").describe() == f"CUDA:1 Old (PyTorch {torch.__version__})"
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ConfigError, match="pip install triton"):
        open_backend("CUDA")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CUDA:2", "no CUDA device 2; PyTorch finds 2"),
        ("TORCH:CPU:1", "no CPU device 1"),
        ("TORCH:ABACUS", "cannot run on a device called 'abacus'"),
        ("TORCH:META", "cannot run on a device called 'meta'"),
        ("NPU", "needs torch_npu"),
        *((name, "unknown device") for name in ("", "TPU", "CUDA:", "CUDA:-1", "TORCH", "CUDA:999", "CUDA\n")),
    ],
)
def test_a_device_that_is_not_there(two_cards, monkeypatch, name, message):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(ConfigError, match=message):
        open_backend(name)


def test_no_card_and_no_pytorch(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ConfigError, match="finds no CUDA device"):
        open_backend("GPU")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ConfigError, match=r"pip install 'relume\[torch\]'"):
        open_backend("CUDA")


@pytest.mark.parametrize("absent", ["torch", "torch_npu"])
@pytest.mark.parametrize("name", ["GPU", "gpu.1", "NPU", "AUTO:GPU,CPU"])
def test_users_of_intels_devices_are_told_what_to_use(monkeypatch, name, absent):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(ConfigError, match='Intel\'s GPUs and NPUs; on such a machine, use "CPU"'):
        open_backend(name)


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float16)])
def test_an_ascend_card_runs_built_ops_on_plain_layouts(monkeypatch, has_bf16, dtype):
    def take_defaults():
        """As on the first Atlas cards, by torch_npu's manual. They are set when the card is first used."""
        npu.config.jit_compile = npu.config.allow_internal_format = True

    npu = SimpleNamespace(
        config=SimpleNamespace(),
        init=take_defaults,
        set_compile_mode=lambda jit_compile: setattr(npu.config, "jit_compile", jit_compile),
        is_available=lambda: True,
        is_bf16_supported=lambda: has_bf16,
        device_count=lambda: 2,
        device=nullcontext,
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=npu))
    monkeypatch.setattr(torch, "get_device_module", {"npu": npu}.get)
    monkeypatch.setattr(torch, "device", lambda kind, index: SimpleNamespace(type=kind, index=index))
    device = find_device("npu", 1)
    assert vars(npu.config) == {"jit_compile": False, "allow_internal_format": False}
    assert held_as(torch.bfloat16, device) == dtype


def test_too_many_threads():
    with pytest.raises(ConfigError, match="threads must be from 1 to 1024"):
        open_backend("TORCH:CPU", 10**9)


def test_running_out_of_memory(plain):
    with pytest.raises(RelumeError, match=r"too little free memory for a KV cache .* cache_size"):
        plain.cache(KVGroup(1024, 1024, 1024), 2**24, 32)

    def failing(error):
        def forward(ops):
            raise error

        return forward

    for error in (torch.OutOfMemoryError("Tried to allocate 2 GiB"), RuntimeError("CUDA error: out of memory")):
        with pytest.raises(RelumeError, match="too little free memory for a step"):
            plain.run(failing(error), [])
    with pytest.raises(RuntimeError, match="another fault"):
        plain.run(failing(RuntimeError("another fault")), [])


def test_a_pipeline_sizes_its_pool_from_free_device_memory(tiny_llama, monkeypatch):
    monkeypatch.setattr("relume.backends.torch.backend.free_memory", lambda device: 2**24)
    assert relume.LLMPipeline(tiny_llama, "TORCH:CPU").get_metrics().cache_size_in_bytes == 2**22


def test_a_closed_pipelines_pool_is_given_back_before_weights_are_loaded(two_cards, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("released"))
    open_backend("TORCH:CUDA")
    assert calls == ["released"]


def test_a_pipeline_first_used_in_inference_mode_works_outside_it(tiny_llama):
    with torch.inference_mode():
        pipe = relume.LLMPipeline(tiny_llama, "TORCH:CPU")
        inside = pipe.generate("Hi", max_new_tokens=5)
    assert pipe.generate("Hi", max_new_tokens=5) == inside


def test_the_command_line_needs_no_native_extension(tiny_llama_gguf):
    program = "import sys; sys.modules['relume.backends.cpu'] = None; from relume.cli.main import main; main()"
    options = ["--device", "TORCH:CPU", "--max-new-tokens", "5"]
    done = subprocess.run(
        [sys.executable, "-c", program, "generate", tiny_llama_gguf, "Hi", *options], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert (
        done.stdout.strip() == relume.LLMPipeline(tiny_llama_gguf, "TORCH:CPU").generate("Hi", max_new_tokens=5).strip()
    )
