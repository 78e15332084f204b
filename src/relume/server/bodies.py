"""Reading a request's body by its schema. No type is coerced, and null means "not given"."""

from codecs import BOM_UTF8
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from relume.server.errors import ApiError
from relume.types.settings import brief


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    _harmless: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change an answer

    @model_validator(mode="before")
    @classmethod
    def _given(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {name: item for name, item in value.items() if item is not None and name not in cls._harmless}

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            value = from_json(data.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            half = "surrogate" in str(error) or "end of hex escape" in str(error)
            cause = "holds half of a character (a lone surrogate)" if half else "is not valid JSON in UTF-8"
            raise ApiError(f"the body {cause}: {error}", code="invalid_json") from None
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise _explain(error, value) from None


def _explain(error: ValidationError, body: Any) -> ApiError:
    """Of a union's failures, the one that got furthest says most."""
    problems = [(_path(each["loc"], body, each["type"] == "missing"), each) for each in error.errors()]
    path, problem = max(problems, key=lambda item: (len(item[0]), not item[1]["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:64]}" for step in path).removeprefix(".")
    if problem["type"] == "extra_forbidden":
        return ApiError(f"{param} is not supported; leave it out", param=param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(f"{param} is missing", param=param, code="missing_required_parameter")
    rule = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return ApiError(
        f"{param or 'the body'}: {rule}; got {brief(problem['input'])}", 400, param or None, "invalid_value"
    )


def _path(location: tuple[int | str, ...], value: Any, missing: bool) -> list[int | str]:
    """The steps that lead through the body; the others name a union's members."""
    path: list[int | str] = []
    for step in location[:-1] if missing else location:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, location[-1]] if missing else path
