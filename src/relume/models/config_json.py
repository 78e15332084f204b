"""A config as JSON, for the model cache.

It is a list of dataclasses, each after those that it holds and with the whole last. Equal ones are stored once,
and a block's file is imported only if the model has that block: both keep a warm start short.
"""

from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any

_PACKAGE = "relume.models."


def to_json(config: Any) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    places: dict[Any, int] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, tuple):
            return [encode(each) for each in value]
        if not is_dataclass(value):
            return value
        if value not in places:
            kind = f"{type(value).__module__.removeprefix(_PACKAGE)}.{type(value).__name__}"
            values = {field.name: encode(getattr(value, field.name)) for field in fields(value)}
            places[value] = len(records)
            records.append({"class": kind, "fields": values})
        return {"place": places[value]}

    encode(config)
    return records


def from_json(records: list[dict[str, Any]]) -> Any:
    made: list[Any] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        return made[value["place"]] if isinstance(value, dict) else value

    for record in records:
        module, _, name = record["class"].rpartition(".")
        kind = getattr(import_module(_PACKAGE + module), name)
        made.append(kind(**{field: decode(value) for field, value in record["fields"].items()}))
    return made[-1]
