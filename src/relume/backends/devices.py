"""Finds the back end for a device name."""

from relume.backends.backend import Backend
from relume.types.errors import ConfigError


def open_backend(device: str = "CPU", threads: int | None = None) -> Backend:
    if device.upper() in ("CPU", "AUTO"):
        from relume.backends.cpu.backend import CpuBackend

        return CpuBackend(threads)
    raise ConfigError(f'unknown device {device!r}: use "CPU"')
