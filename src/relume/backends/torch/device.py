"""Finds a device, and turns its failures into clear errors."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from relume.types.errors import ConfigError, RelumeError

_LEAST_CAPABILITY = (8, 0)  # Triton's, and that of BF16 on tensor cores


def find_device(kind: str, index: int) -> torch.device:
    if kind == "npu":
        try:
            import_module("torch_npu")  # which adds the device to PyTorch
        except ImportError as error:
            raise ConfigError(f"the card needs torch_npu ({error}); install it") from None
    try:
        module = torch.get_device_module(kind)
    except RuntimeError:
        raise ConfigError(f'PyTorch cannot run on a device called {kind!r}; try "CUDA" or "TORCH:CPU"') from None
    count = module.device_count() if module.is_available() else 0
    if not count:
        raise ConfigError(
            f"PyTorch {torch.__version__} finds no {kind.upper()} device; "
            'check the driver and that this build of PyTorch supports it, or use "CPU"'
        )
    if index >= count:
        raise ConfigError(f"there is no {kind.upper()} device {index}; PyTorch finds {count}, numbered from 0")
    if kind == "npu":
        _set_up_ascend(module, index)
    return torch.device(kind) if kind == "cpu" else torch.device(kind, index)


def _set_up_ascend(npu: ModuleType, index: int) -> None:
    """Both settings hold for the whole process, and their defaults depend on the card."""
    with npu.device(index):
        npu.init()  # which sets those defaults
        npu.set_compile_mode(jit_compile=False)  # or an op is compiled for each new shape, as in almost every step
        npu.config.allow_internal_format = False  # ops on Ascend's own layouts cannot be captured


def has_bf16(device: torch.device) -> bool:
    """In hardware. A T4 or V100 has none, although `torch.cuda.is_bf16_supported` says yes."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= _LEAST_CAPABILITY
    return device.type != "npu" or bool(torch.get_device_module("npu").is_bf16_supported())


def require_triton(device: torch.device) -> None:
    way_out = 'use "TORCH:CUDA", which is slower and expands quantised weights'
    if not find_spec("triton"):
        raise ConfigError(f'"CUDA" needs Triton; run: pip install triton, or {way_out}')
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < _LEAST_CAPABILITY:
        raise ConfigError(f"{describe(device)} is older than the kernels' compute capability 8.0; {way_out}")


def describe(device: torch.device) -> str:
    name = getattr(getattr(torch, device.type, None), "get_device_name", None)
    return f"{str(device).upper()} {name(device.index)}" if name else str(device).upper()


def free_memory(device: torch.device) -> int | None:
    """None for a device that shares the host's memory."""
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    release_unused(device)  # what loading used and gave back
    return int(module.mem_get_info(device.index)[0])


def release_unused(device: torch.device) -> None:
    """Give the device back the memory that PyTorch keeps for reuse."""
    if release := getattr(getattr(torch, device.type, None), "empty_cache", None):
        release()


@contextmanager
def using(device: torch.device, purpose: str, advice: str) -> Iterator[None]:
    """Make `device` this thread's current one, which is where kernels and captures go."""
    select = getattr(getattr(torch, device.type, None), "device", None)
    try:
        # A tensor made in a caller's inference mode could not be written to outside it, or by another thread.
        with select(device.index) if select else nullcontext(), torch.inference_mode(False):
            yield
    except RuntimeError as error:
        # Only PyTorch's own CUDA allocator has a class for this; the driver and other devices have just words.
        worded = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
        if not (worded or isinstance(error, torch.OutOfMemoryError)):
            raise
        raise RelumeError(f"{describe(device)} has too little free memory for {purpose}; {advice}") from None
