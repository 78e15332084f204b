"""How a model is loaded."""

import os
import re
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from relume.backends.backend import Backend, Precision
from relume.backends.caches import KVPrecision
from relume.backends.devices import open_backend
from relume.types.errors import ConfigError
from relume.types.settings import flag

QUANTIZATIONS = ("q8_0", "q4_k", "q4_0")
DEFAULT_CACHE_LIMIT = "50GB"
DEFAULT_PROMPT_CACHE_LIMIT = "10GB"
_Name = TypeVar("_Name", bound=str)


@dataclass(frozen=True, slots=True)
class LoadOptions:
    device: str = "CPU"
    threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None  # None or "": write nothing
    cache_limit: int | str | None = None  # bytes, or a size such as "20GB"
    quantize: str | None = None
    max_context: int | None = None
    kv_cache_type: KVPrecision = "f16"
    precision: Precision | None = None  # of products with BF16 weights; None is the faster
    progress: bool = False
    refresh: bool = False  # ask the hub for a newer commit of a model that is already downloaded

    def __post_init__(self) -> None:
        if not isinstance(self.device, str):
            raise ConfigError(f'device must be a name such as "CPU", not {self.device!r}.')
        flag("refresh", self.refresh)
        for name in ("threads", "max_context"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ConfigError(f"{name} must be a whole number above 0, not {value!r}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None) or "\0" in str(self.cache_dir):
            raise ConfigError(f"cache_dir must be the path of a folder, not {self.cache_dir!r}.")
        if self.cache_limit is not None:
            parse_size(self.cache_limit)
        if self.quantize is not None:
            if str(self.quantize).lower() not in QUANTIZATIONS:
                raise ConfigError(f"quantize must be {' or '.join(QUANTIZATIONS)}, not {self.quantize!r}.")
            object.__setattr__(self, "quantize", self.quantize.lower())
        object.__setattr__(self, "kv_cache_type", parse_kv_precision(self.kv_cache_type))
        if self.precision is not None:
            precision = _parse_type(self.precision, "precision (INFERENCE_PRECISION_HINT)", get_args(Precision))
            object.__setattr__(self, "precision", precision)

    def open_backend(self) -> Backend:
        return open_backend(self.device, self.threads, self.kv_cache_type, self.precision)

    @property
    def cache_limit_bytes(self) -> int:
        return parse_size(DEFAULT_CACHE_LIMIT if self.cache_limit is None else self.cache_limit)


def parse_kv_precision(given: Any) -> KVPrecision:
    known: tuple[KVPrecision, ...] = get_args(KVPrecision)
    return _parse_type(given, "kv_cache_type (KV_CACHE_PRECISION)", known)


def _parse_type(given: Any, option: str, known: tuple[_Name, ...]) -> _Name:
    """From a name as OpenVINO spells it, or from an `openvino.Type`."""
    name = given.get_type_name() if hasattr(given, "get_type_name") else given
    for each in known:
        if each == str(name).lower().replace("fp", "f"):
            return each
    raise ConfigError(f"{option} must be {' or '.join(known)}, not {name!r}.")


def parse_size(size: int | str) -> int:
    """Bytes from a count or a size with a unit: 1 GB is 1000 MB, and 1 GiB is 1024 MiB."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(size).strip().lower())
    if not match:
        raise ConfigError(f"The cache limit must be a number of bytes or a size such as 20GB, not {size!r}.")
    number, prefix, binary = match.groups()
    unit: int = (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return round(float(number) * unit)


def format_size(size: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= unit_bytes:
            return f"{size / unit_bytes:.1f} {unit}"
    return f"{size:.0f} B"
