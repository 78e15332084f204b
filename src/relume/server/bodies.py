"""Reading a request's body by its schema. No type is coerced, and null means "not given".

So that a refusal is cheap, every list in a schema sets `fail_fast`, and every union says how its member is chosen.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from functools import cache
from itertools import islice
from typing import Any, ClassVar, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Discriminator, Tag, ValidationError, model_validator
from pydantic_core import from_json

from relume.server import limits
from relume.server.errors import ApiError
from relume.server.unknown_fields import NAME_CHARACTERS, meant_name
from relume.types.settings import brief

STRING, LIST, OBJECT = Tag("<str>"), Tag("<list>"), Tag("<dict>")  # a union's members, as `json_type` names them
_ITEMS_AT_ONCE = 256


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)
    most_values: ClassVar[int] = limits.BODY_VALUES
    _harmless: ClassVar[frozenset[str]] = frozenset()  # fields that are not meant to change an answer
    # Fields that would change it and that we lack, each with the values that ask for nothing.
    _lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: item for name, item in value.items() if item is not None}

    @classmethod
    def read(cls, data: bytes, ignored: list[str] | None = None) -> Self:
        """`ignored` is given the paths of the unknown fields that were passed over, such as `messages[].id`."""
        try:
            value = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            half = "surrogate" in str(error) or "end of hex escape" in str(error)
            cause = "holds half of a character (a lone surrogate)" if half else "is not valid JSON in UTF-8"
            raise ApiError(f"the body {cause}: {error}", code="invalid_json") from None
        try:
            body = cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error, value) from None
        unknown: dict[str, None] = {}
        body._check_names(value, "", unknown)
        if ignored is not None:
            ignored += unknown
        return body

    def _check_names(self, given: dict[str, Any], place: str, unknown: dict[str, None]) -> None:
        """Of this object and of those in it."""
        spellings, used = _spellings(type(self)), dict[str, str]()
        for name, value in given.items():
            if value is None or name in self._harmless:
                continue
            if name not in spellings:
                self._check_unknown(name, value, place, unknown)
            elif (other := used.setdefault(spellings[name], name)) != name and given[other] != value:
                raise ApiError(f"{place}{other} and {place}{name} differ; give one", param=place + name)
            elif isinstance(read := getattr(self, spellings[name]), Body):
                read._check_names(value, f"{place}{name}.", unknown)
            elif isinstance(read, list) and read and isinstance(read[0], Body):
                for index, (item, given_item) in enumerate(zip(read, value, strict=True)):
                    item._check_names(given_item, f"{place}{name}[{index}].", unknown)

    def _check_unknown(self, name: str, value: Any, place: str, unknown: dict[str, None]) -> None:
        param = place + name[:NAME_CHARACTERS]
        path = re.sub(r"\d+", "", place) + name[:NAME_CHARACTERS]
        if name in self._lacking:
            if value not in self._lacking[name]:
                raise ApiError(f"{param} is not supported; leave it out", param=param, code="unsupported_parameter")
        elif path not in unknown:
            # `model` has no effect, so a name that is like it cannot be a slip that matters.
            if meant := meant_name(name, (known for known in _spellings(type(self)) if known != "model")):
                raise ApiError(f"{param!r} is unknown; did you mean {meant}?", param=param, code="unknown_parameter")
            if len(unknown) >= limits.UNKNOWN_FIELDS:
                raise ApiError(f"the body has over {limits.UNKNOWN_FIELDS} unknown fields; leave them out")
            unknown[path] = None


@cache
def _spellings(kind: type[Body]) -> dict[str, str]:
    """For each name in a body, the field that takes it."""
    spellings: dict[str, str] = {}
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        spellings |= dict.fromkeys(map(str, alias.choices if isinstance(alias, AliasChoices) else [alias]), name)
    return spellings


def json_type(value: Any) -> str:
    return f"<{type(value).__name__}>"


def type_of(value: Any) -> str:
    """Its `type`, as a union's tag. Pydantic asks about JSON when it reads, and about a `Body` when it writes."""
    kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    return f"<{kind:.64}>" if isinstance(kind, str) else "<untyped>"


def one_of(forms: str, choose: Callable[[Any], str] = json_type) -> Discriminator:
    """Only the member that a value looks like is tried, so an error is about what the client meant."""
    return Discriminator(choose, custom_error_type="form", custom_error_message=f"Input should be {forms}")


def fail_fast(value: Any, validate: Callable[[Any], dict[Any, Any]]) -> dict[Any, Any]:
    """For an object with many keys. Pydantic would make an error for each bad one."""
    if not isinstance(value, dict):
        return validate(value)
    valid, items = dict[Any, Any](), iter(value.items())
    while some := dict(islice(items, _ITEMS_AT_ONCE)):
        valid |= validate(some)
    return valid


def _explain(error: ValidationError, body: Any) -> ApiError:
    problem = error.errors()[0]
    path = _path(problem["loc"], body, problem["type"] == "missing")
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:NAME_CHARACTERS]}" for step in path)
    param = "".join(steps).removeprefix(".")
    if problem["type"] == "missing":
        return ApiError(f"{param} is missing", param=param, code="missing_required_parameter")
    rule = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    place = param if param.isprintable() else repr(param)
    message = f"{place or 'the body'}: {rule.removeprefix('Value error, ')}; got {brief(problem['input']):.200}"
    return ApiError(message, 400, param or None, "invalid_value")


def _path(location: tuple[int | str, ...], value: Any, missing: bool) -> list[int | str]:
    """The steps that lead through the body; the others name a union's members."""
    path: list[int | str] = []
    for step in location[:-1] if missing else location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, location[-1]] if missing else path
