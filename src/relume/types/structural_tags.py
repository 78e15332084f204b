"""Structural tags: the parts from which the form of an answer is put together."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from relume.types.errors import ConfigError
from relume.types.schema_text import schema_text
from relume.types.settings import Check, Settings, brief, require


def text(name: str, value: Any) -> str:
    require(isinstance(value, str), f"{name} must be a string, not {brief(value)}")
    return str(value)


def part(name: str, value: Any) -> "Part | str":
    """A string is a part in XGrammar's JSON."""
    if not isinstance(value, Part | str):
        raise ConfigError(f"{name} must be a structural tag, such as StructuredOutputConfig.Regex, not {brief(value)}")
    return value


def _list_of(check: Check) -> Check:
    def check_list(name: str, value: Any) -> list[Any]:
        if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
            raise ConfigError(f"{name} must be a list, not {brief(value)}")
        return [check(f"each of {name}", item) for item in value]

    return check_list


def _instance_of(kind: type) -> Check:
    def check_instance(name: str, value: Any) -> Any:
        if not isinstance(value, kind):
            raise ConfigError(f"{name} must be a {kind.__name__}, not {brief(value)}")
        return value

    return check_instance


class Part(Settings):
    """`a + b` is one and then the other, and `a | b` is either."""

    def __add__(self, other: "Part | str") -> "Concat":
        return Concat(_elements(Concat, self) + _elements(Concat, other))

    def __or__(self, other: "Part | str") -> "Union":
        return Union(_elements(Union, self) + _elements(Union, other))


class AnyText(Part):
    """Within a `Tag`, any text up to the tag's end."""


class _Written(Part):
    value: str = ""

    _checks: ClassVar[Mapping[str, Check]] = {"value": text}

    def __init__(self, value: str) -> None:
        super().__init__(value=value)


class ConstString(_Written):
    """Exactly this text."""


class Regex(_Written):
    """A text that matches the pattern."""


class EBNF(_Written):
    """A text of a GBNF grammar with a rule `root`."""


class JSONSchema(Part):
    """JSON by a schema, which may be text, a dict or a Pydantic model."""

    value: str = ""

    _checks: ClassVar[Mapping[str, Check]] = {"value": lambda _, value: schema_text("a JSONSchema", value)}

    def __init__(self, value: Any) -> None:
        super().__init__(value=value)


class QwenXMLParametersFormat(Part):
    """An object by a schema, with each property as `<parameter=KEY>`, its value and `</parameter>`."""

    json_schema: str = ""

    _checks: ClassVar[Mapping[str, Check]] = {"json_schema": schema_text}

    def __init__(self, json_schema: Any) -> None:
        super().__init__(json_schema=json_schema)


class _Several(Part):
    elements: Sequence[Part | str] = ()

    _checks: ClassVar[Mapping[str, Check]] = {"elements": _list_of(part)}

    def __init__(self, *parts: Any, elements: Iterable[Part | str] | None = None) -> None:
        """Takes the parts, or one list of them."""
        require(elements is None or not parts, "give the parts by position or as elements, not both")
        listed = len(parts) == 1 and not isinstance(parts[0], Part | str)
        super().__init__(elements=elements if elements is not None else parts[0] if listed else parts)


class Concat(_Several):
    """Each part in turn."""


class Union(_Several):
    """One of the parts."""


def _elements(kind: type[_Several], value: Part | str) -> list[Part | str]:
    return list(value.elements) if isinstance(value, kind) else [value]


class Tag(Part):
    """The content between two fixed texts."""

    begin: str = ""
    content: Part | str = ""
    end: str = ""

    _checks: ClassVar[Mapping[str, Check]] = {"begin": text, "content": part, "end": text}

    def __init__(self, begin: str, content: Part | str, end: str) -> None:
        super().__init__(begin=begin, content=content, end=end)


class TriggeredTags(Part):
    """Free text, in which a trigger must go on as one of the tags that begin with it."""

    triggers: Sequence[str] = ()
    tags: Sequence[Tag] = ()
    at_least_one: bool = False  # the text begins with a tag
    stop_after_first: bool = False

    _checks: ClassVar[Mapping[str, Check]] = {"triggers": _list_of(text), "tags": _list_of(_instance_of(Tag))}

    def __init__(
        self, triggers: Sequence[str], tags: Sequence[Tag], at_least_one: bool = False, stop_after_first: bool = False
    ) -> None:
        super().__init__(triggers=triggers, tags=tags, at_least_one=at_least_one, stop_after_first=stop_after_first)


class TagsWithSeparator(Part):
    """Any number of the tags, with the separator and nothing else between them."""

    tags: Sequence[Tag] = ()
    separator: str = ""
    at_least_one: bool = False
    stop_after_first: bool = False

    _checks: ClassVar[Mapping[str, Check]] = {"tags": _list_of(_instance_of(Tag)), "separator": text}

    def __init__(
        self, tags: Sequence[Tag], separator: str, at_least_one: bool = False, stop_after_first: bool = False
    ) -> None:
        super().__init__(tags=tags, separator=separator, at_least_one=at_least_one, stop_after_first=stop_after_first)


class StructuralTagItem(Settings):
    """An older way to write a `Tag` whose content is a `JSONSchema`."""

    begin: str = ""
    schema: str = ""
    end: str = ""

    _checks: ClassVar[Mapping[str, Check]] = {"begin": text, "schema": schema_text, "end": text}


class StructuralTagsConfig(Settings):
    """An older way to write `TriggeredTags`."""

    structural_tags: Sequence[StructuralTagItem] = ()
    triggers: Sequence[str] = ()

    _checks: ClassVar[Mapping[str, Check]] = {
        "structural_tags": _list_of(_instance_of(StructuralTagItem)),
        "triggers": _list_of(text),
    }
