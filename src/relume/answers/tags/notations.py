"""The other ways to write structural tags: XGrammar's JSON, and `StructuralTagsConfig`."""

import json
from typing import Any

from relume.types import structural_tags as tags
from relume.types.schema_text import SCHEMA_LEVELS, is_too_deep
from relume.types.settings import brief

# For each "type": its class, and the keys that hold that class's arguments, in their order.
_FORMATS: dict[str, tuple[type[tags.Part], tuple[str, ...]]] = {
    "any_text": (tags.AnyText, ()),
    "const_string": (tags.ConstString, ("value",)),
    "regex": (tags.Regex, ("pattern",)),
    "grammar": (tags.EBNF, ("grammar",)),
    "json_schema": (tags.JSONSchema, ("json_schema",)),
    "qwen_xml_parameter": (tags.QwenXMLParametersFormat, ("json_schema",)),
    "sequence": (tags.Concat, ("elements",)),
    "or": (tags.Union, ("elements",)),
    "tag": (tags.Tag, ("begin", "content", "end")),
    "triggered_tags": (tags.TriggeredTags, ("triggers", "tags", "at_least_one", "stop_after_first")),
    "tags_with_separator": (tags.TagsWithSeparator, ("tags", "separator", "at_least_one", "stop_after_first")),
}
_DEFAULTS = {"at_least_one": False, "stop_after_first": False}


def as_part(given: tags.Part | tags.StructuralTagsConfig | str) -> tags.Part:
    """Raises ValueError or ConfigError."""
    if isinstance(given, tags.StructuralTagsConfig):
        items = [tags.Tag(item.begin, tags.JSONSchema(item.schema), item.end) for item in given.structural_tags]
        return tags.TriggeredTags(given.triggers, items)
    if not isinstance(given, str):
        return given
    if is_too_deep(given):
        raise ValueError(f"their JSON is nested more than {SCHEMA_LEVELS} levels deep")
    try:
        node = json.loads(given)
    except ValueError as error:
        raise ValueError(f"{brief(given)} is not a tag in JSON ({error}); for a fixed text, use ConstString") from None
    if isinstance(node, dict) and node.get("type") == "structural_tag" and node.keys() == {"type", "format"}:
        node = node["format"]
    return _from_json(node)


def _from_json(node: Any, usual_type: str = "") -> tags.Part:
    name = node.get("type", usual_type) if isinstance(node, dict) else None
    if not isinstance(name, str) or name not in _FORMATS:
        raise ValueError(f'{brief(node)} must be an object whose "type" is one of {", ".join(_FORMATS)}')
    kind, keys = _FORMATS[name]
    if unknown := node.keys() - {"type", *keys}:
        raise ValueError(f"the key {min(unknown)!r} of {name} is not supported")
    if missing := set(keys) - node.keys() - _DEFAULTS.keys():
        raise ValueError(f"{name} needs the key {min(missing)!r}")
    return kind(*(_argument(key, (_DEFAULTS | node)[key]) for key in keys))


def _argument(key: str, value: Any) -> Any:
    if key in ("elements", "tags"):
        if not isinstance(value, list):
            raise ValueError(f"{key} must be a list, not {brief(value)}")
        return [_from_json(each, "tag" if key == "tags" else "") for each in value]
    if key == "json_schema":
        return json.dumps(value)
    return _from_json(value) if key == "content" else value
