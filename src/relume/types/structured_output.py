"""What an answer must look like: a JSON schema, a regular expression, a grammar or structural tags."""

from collections.abc import Mapping
from typing import Any, ClassVar

from relume.types import structural_tags as tags
from relume.types.schema_text import schema_text
from relume.types.settings import Check, Settings, optional, require


def _tags(name: str, value: Any) -> Any:
    return value if isinstance(value, tags.StructuralTagsConfig) else tags.part(name, value)


class StructuredOutputConfig(Settings):
    """Set exactly one field. A schema may be given as text, a dict or a Pydantic model, and is kept as text."""

    json_schema: str | None = None
    regex: str | None = None
    grammar: str | None = None  # EBNF with a rule named `root`
    structural_tags_config: tags.Part | tags.StructuralTagsConfig | str | None = None
    compound_grammar: tags.Part | str | None = None  # an older name for the same

    AnyText = tags.AnyText
    Concat = tags.Concat
    ConstString = tags.ConstString
    EBNF = tags.EBNF
    JSONSchema = tags.JSONSchema
    QwenXMLParametersFormat = tags.QwenXMLParametersFormat
    Regex = tags.Regex
    Tag = tags.Tag
    TagsWithSeparator = tags.TagsWithSeparator
    TriggeredTags = tags.TriggeredTags
    Union = tags.Union

    _checks: ClassVar[Mapping[str, Check]] = {
        "json_schema": optional(schema_text),
        "regex": optional(tags.text),
        "grammar": optional(tags.text),
        "structural_tags_config": optional(_tags),
        "compound_grammar": optional(tags.part),
    }

    def validate(self) -> None:
        given = self.changed_fields()
        require(
            len(given) == 1,
            "set exactly one of json_schema, regex, grammar and structural_tags_config, "
            f"not {' and '.join(given) or 'none'}",
        )
