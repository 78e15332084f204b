"""How each family writes tool calls and thoughts. A new format is a file here, and an entry in a table below."""

from relume.answers.formats.base import ThoughtFormat, ToolFormat
from relume.answers.formats.hermes import HERMES, THINK
from relume.answers.formats.llama import LLAMA
from relume.answers.formats.mistral import MISTRAL, MISTRAL_NAME_FIRST

TOOL_FORMATS: tuple[ToolFormat, ...] = (HERMES, LLAMA, MISTRAL, MISTRAL_NAME_FIRST)
THOUGHT_FORMATS: tuple[ThoughtFormat, ...] = (THINK,)

# In some vocabularies each of these is one token, and perhaps a control token.
MARKERS = tuple(
    dict.fromkeys(marker for table in (THOUGHT_FORMATS, TOOL_FORMATS) for each in table for marker in each.markers)
)
