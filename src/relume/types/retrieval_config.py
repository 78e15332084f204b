"""The configs of `TextEmbeddingPipeline` and `TextRerankPipeline`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, ClassVar

from relume.types.settings import Check, Settings, brief, flag, integer, optional, require


class PoolingType(IntEnum):
    CLS = 0
    MEAN = 1
    LAST_TOKEN = 2


def _positive(name: str, value: Any) -> int:
    return integer(name, value, least=1)


def _text(name: str, value: Any) -> Any:
    require(isinstance(value, str), f"{name} must be a text, not {brief(value)}")
    return value


def _side(name: str, value: Any) -> Any:
    require(
        isinstance(value, str) and value in ("left", "right"), f"{name} must be 'left' or 'right', not {brief(value)}"
    )
    return value


def _pooling_type(name: str, value: Any) -> PoolingType:
    is_known = isinstance(value, int) and not isinstance(value, bool) and value in list(PoolingType)
    require(is_known, f"{name} must be a TextEmbeddingPipeline.PoolingType, not {brief(value)}")
    return PoolingType(value)


class LengthConfig(Settings):
    """Nothing is ever padded, so the two fields about padding change no result."""

    max_length: int | None = None  # in tokens; None is the model's own limit
    truncate: bool | None = None  # whether a longer input is cut, and not refused; None is if `max_length` is set
    pad_to_max_length: bool | None = None
    padding_side: str | None = None

    _checks: ClassVar[Mapping[str, Check]] = {
        "max_length": optional(_positive),
        "truncate": optional(flag),
        "pad_to_max_length": optional(flag),
        "padding_side": optional(_side),
    }

    def validate(self) -> None:
        """Each field was checked when it was set, and none rules out another."""
        self._update(vars(self))

    def cuts(self) -> bool:
        return self.max_length is not None if self.truncate is None else self.truncate


class EmbeddingConfig(LengthConfig):
    """A field that is None follows the model's own settings."""

    pooling_type: PoolingType | None = None
    normalize: bool | None = None
    query_instruction: str | None = None
    embed_instruction: str | None = None
    dimensions: int | None = None  # how many of a vector's first values to keep
    batch_size: int | None = None  # if set, each call must have just so many texts

    _checks: ClassVar[Mapping[str, Check]] = {
        **LengthConfig._checks,
        "pooling_type": optional(_pooling_type),
        "normalize": optional(flag),
        "query_instruction": optional(_text),
        "embed_instruction": optional(_text),
        "dimensions": optional(_positive),
        "batch_size": optional(_positive),
    }


class RerankConfig(LengthConfig):
    top_n: int = 3
    query_instruction: str | None = None  # None follows the model's own settings

    _checks: ClassVar[Mapping[str, Check]] = {**LengthConfig._checks, "query_instruction": optional(_text)}
