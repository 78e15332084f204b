"""Finds the back end for a device name."""

import re

from relume.backends.backend import Backend, Precision
from relume.backends.caches import KVPrecision
from relume.types.errors import ConfigError

# OpenVINO writes "GPU.1" where PyTorch writes "cuda:1".
_TORCH_NAME = re.compile(r"(?:(?P<own>cuda|gpu|npu)|torch:(?P<plain>[a-z]+))(?:[:.](?P<index>[0-9]{1,2}))?")
# OpenVINO's users mean other devices by these names.
_MEANINGS = {"gpu": '"GPU" is an NVIDIA card', "npu": '"NPU" is an Ascend card'}
_NOT_INTEL = 'Relume has no kernels for Intel\'s GPUs and NPUs; on such a machine, use "CPU"'


def is_native(device: str) -> bool:
    """Whether Relume's own CPU kernels run it, whose results do not depend on what else is in a step."""
    return device.upper() in ("CPU", "AUTO")


def card_of(device: str) -> tuple[str, int]:
    """PyTorch's name for the kind of device, and the card's number. "cpu" for a name that is not PyTorch's."""
    if not (name := _TORCH_NAME.fullmatch(device.lower())):
        return "cpu", 0
    return "cuda" if name["own"] == "gpu" else name["own"] or name["plain"], int(name["index"] or 0)


def open_backend(
    device: str = "CPU",
    threads: int | None = None,
    kv_precision: KVPrecision = "f16",
    precision: Precision | None = None,
) -> Backend:
    """Refuses a device that cannot keep keys and values in `kv_precision`, or multiply in `precision`."""
    if is_native(device):
        from relume.backends.cpu.backend import CpuBackend

        return CpuBackend(threads, precision)
    if not (name := _TORCH_NAME.fullmatch(device.lower())):
        note = f". {_NOT_INTEL}" if any(kind in device.lower() for kind in _MEANINGS) else ""  # as in "AUTO:GPU,CPU"
        raise ConfigError(f'unknown device {device!r}: use "CPU", "CUDA", "CUDA:1", "NPU" or "TORCH:CPU"{note}')
    try:
        return _open_torch(device, name, threads, kv_precision, precision)
    except ConfigError as error:
        if meaning := _MEANINGS.get(name["own"]):
            raise ConfigError(f"{meaning} here. {_NOT_INTEL}. Otherwise: {error}") from None
        raise


def _open_torch(
    device: str, name: re.Match[str], threads: int | None, kv_precision: KVPrecision, precision: Precision | None
) -> Backend:
    if precision:
        raise ConfigError(f'only the device "CPU" has a choice of precision; leave it out on {device!r}')
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise ConfigError(f"device {device!r} needs PyTorch ({error}); run: pip install 'relume[torch]'") from None
    from relume.backends.torch.backend import TorchBackend
    from relume.backends.torch.device import find_device
    from relume.backends.torch.storage import require_f16

    require_f16(kv_precision)
    return TorchBackend(find_device(*card_of(device)), threads, triton=name["own"] in ("cuda", "gpu"))
