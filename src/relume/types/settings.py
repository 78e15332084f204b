"""The base of the config classes: named fields that check their type when they are set."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from reprlib import Repr
from typing import Any, ClassVar, Self

from relume.types.errors import ConfigError

MAX = 2**64 - 1  # "unset", wherever a field is a limit
_LARGEST = 2.0**127  # logits are float32. NaN fails a comparison with this too

brief = Repr().repr  # a value cut short enough for a one-line message

Check = Callable[[str, Any], Any]  # takes a field's name and a value, and returns what to store


def unknown_name(kind: str, name: str, known: Iterable[str]) -> ConfigError:
    from difflib import get_close_matches

    spellings = {candidate.lower(): candidate for candidate in sorted(known)}
    nearest = get_close_matches(name.lower(), spellings, n=1, cutoff=0.5)
    hint = f"did you mean {spellings[nearest[0]]!r}?" if nearest else f"choose from {', '.join(spellings.values())}"
    return ConfigError(f"unknown {kind} {name!r}; {hint}")


def unsupported(name: str, feature: str) -> ConfigError:
    return ConfigError(f"{name} is not supported: Relume does not implement {feature}; leave it out")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ConfigError(message)


def flag(name: str, value: Any) -> bool:
    if not (isinstance(value, Integral) or type(value).__module__ == "numpy") or value not in (0, 1):
        raise ConfigError(f"{name} must be True or False, not {brief(value)}")
    return bool(value)


def integer(name: str, value: Any, least: int = -1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= MAX:
        raise ConfigError(f"{name} must be a whole number from {least} to 2**64 - 1, not {brief(value)}")
    return int(value)


def count(name: str, value: Any) -> int:
    return integer(name, value, least=0)


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not value < _LARGEST or value <= -_LARGEST:
        raise ConfigError(f"{name} must be a finite number, not {brief(value)}")
    return float(value)


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


class Settings:
    """A subclass's annotated class attributes are its fields, with their defaults."""

    _checks: ClassVar[Mapping[str, Check]] = {}  # by field, where the default's type does not say enough
    _unsupported: ClassVar[Mapping[str, str]] = {}  # fields that must keep their default, and the feature behind each
    _defaults: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        names = [*getattr(cls, "_defaults", ()), *cls.__annotations__]
        cls._defaults = {name: getattr(cls, name) for name in names if not name.startswith("_")}

    def __init__(self, **fields: Any) -> None:
        self._update(fields)

    def _update(self, fields: Mapping[str, Any]) -> None:
        vars(self).update({name: self._checked(name, value) for name, value in fields.items()})

    def _checked(self, name: str, value: Any) -> Any:
        if name not in self._defaults:
            raise unknown_name(f"{type(self).__name__} field", name, self._defaults.keys() - self._unsupported.keys())
        default = self._defaults[name]
        if name in self._unsupported:
            if value != default and value != []:
                raise unsupported(name, self._unsupported[name])
            return default
        by_type: dict[type, Check] = {bool: flag, int: count, float: number}
        return (self._checks.get(name) or by_type[type(default)])(name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def copy(self) -> Self:
        """An independent copy. Sets and dicts are checked again, since they can be changed in place."""
        twin = object.__new__(type(self))
        for name, value in vars(self).items():
            if isinstance(value, set | dict):
                value = self._checked(name, value)
            vars(twin)[name] = value.copy() if isinstance(value, Settings) else value
        return twin

    __copy__ = copy

    def changed_fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = {name: getattr(self, name) for name in self._defaults}
        return {name: value for name, value in values.items() if value != self._defaults[name]}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.changed_fields() == other.changed_fields()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.changed_fields().items())})"
