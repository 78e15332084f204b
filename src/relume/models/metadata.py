"""Typed, bounded reading of config.json and of GGUF keys: both are input that nobody has checked."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from relume.types.errors import ModelError

T = TypeVar("T")

# Each is several times the largest in a published model.
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 1024
MAX_TAPS = 16  # the native kernel takes no more
MAX_EXPERTS = 4096
MAX_WIDTH = 1 << 18
MAX_VOCABULARY = 1 << 22
MAX_CONTEXT = 1 << 26
MAX_NUMBER = 1e12


class Metadata:
    """A getter with no `default` demands its key. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        """`prefix` is where `values` lie in the file, for messages."""
        self._values, self._prefix = values, prefix

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """The value, unchecked, as plain Python."""
        value = self._values[key] if key in self else default
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Metadata":
        """Defaults fill absent keys only: a stored null still turns a feature off."""
        return Metadata({**defaults, **self._values}, self._prefix)

    def with_values(self, **values: Any) -> "Metadata":
        return Metadata({**self._values, **values}, self._prefix)

    def under(self, prefix: str) -> "Metadata":
        """The GGUF keys that start with `prefix`, without it."""
        values = {key.removeprefix(prefix): value for key, value in self._values.items() if key.startswith(prefix)}
        return Metadata(values, self._prefix + prefix)

    def section(self, key: str) -> "Metadata":
        """A nested JSON object; empty if absent."""
        values = self.get(key, {})
        if not isinstance(values, dict):
            raise self.invalid(key, "an object")
        return Metadata(values, f"{self._prefix}{key}.")

    def count(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is float and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        """A positive number, or with `zero` also 0."""
        value = self.get(key, default)
        if not _is_positive(value) and not (zero and type(value) in (int, float) and value == 0):
            raise self.invalid(key, f"a number from {1 / MAX_NUMBER:g} to {MAX_NUMBER:g}")
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise self.invalid(key, "true or false")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.invalid(key, f"one of {', '.join(options)}")
        return options[value]

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or not all(map(_is_positive, values)):
            raise self.invalid(key, f"a list of {length} positive numbers")
        return values

    def counts(self, key: str, most: int, least: int = 0) -> list[int]:
        """A list of any length."""
        values = self.get(key)
        if not isinstance(values, list) or not all(type(value) is int and least <= value <= most for value in values):
            raise self.invalid(key, f"a list of whole numbers from {least} to {most}")
        return values

    def flags(self, key: str, length: int, off: object = False, on: object = True) -> list[bool]:
        """A list in which each entry is one of two values."""
        values = self.get(key)
        if not isinstance(values, list) or len(values) != length or not all(value in (off, on) for value in values):
            raise self.invalid(key, f"a list of {length} entries, each {off} or {on}")
        return [value == on for value in values]

    def refuse(self, key: str, unless: object = None) -> None:
        """Fail if the model asks for something that would otherwise be ignored."""
        if key in self and self.get(key) != unless:
            raise ModelError(
                f"The model sets {self._show(key)}, which Relume does not support; use a model without that option."
            )

    def refuse_all_but(self, known: Iterable[str]) -> None:
        for key in sorted(self._values.keys() - set(known)):
            self.refuse(key)

    def invalid(self, key: str, expected: str) -> ModelError:
        found = f"sets {self._show(key)}" if key in self else f"does not set {self._prefix}{key}"
        return ModelError(f"The model {found}, where Relume needs {expected}; check its config or download it again.")

    def _show(self, key: str) -> str:
        name = self._prefix + key
        return f"{name if name.isprintable() else repr(name):.100} to {reprlib.repr(self.get(key))}"


def _is_positive(value: Any) -> bool:
    # BERT's epsilon is the least, and float32 rounds it down.
    return type(value) in (int, float) and bool(0.999 / MAX_NUMBER <= value <= MAX_NUMBER)
