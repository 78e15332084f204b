"""How each family writes tool calls and thoughts. A new format is a file here, and an entry in a table below."""

import re

from relume.answers.formats.base import ThoughtFormat, ToolFormat
from relume.answers.formats.gemma import GEMMA, GEMMA_THOUGHT
from relume.answers.formats.glm import GLM
from relume.answers.formats.granite import GRANITE, GRANITE_THOUGHT
from relume.answers.formats.harmony import HARMONY, HARMONY_CALLS
from relume.answers.formats.hermes import HERMES, THINK
from relume.answers.formats.lfm import LFM
from relume.answers.formats.llama import LLAMA
from relume.answers.formats.mistral import MISTRAL, MISTRAL_NAME_FIRST, MISTRAL_THOUGHT
from relume.answers.formats.nemotron import NEMOTRON
from relume.answers.formats.qwen_xml import QWEN_XML

# The first whose signature matches is taken. LFM's and Granite's are the loosest.
TOOL_FORMATS: tuple[ToolFormat, ...] = (
    HERMES, LLAMA, MISTRAL, MISTRAL_NAME_FIRST, NEMOTRON, QWEN_XML, GLM, GEMMA, HARMONY_CALLS, LFM, GRANITE
)  # fmt: skip
THOUGHT_FORMATS: tuple[ThoughtFormat, ...] = (HARMONY, GEMMA_THOUGHT, GRANITE_THOUGHT, THINK, MISTRAL_THOUGHT)

# In some vocabularies each of these is one token, and perhaps a control token.
MARKERS = tuple(
    dict.fromkeys(marker for table in (THOUGHT_FORMATS, TOOL_FORMATS) for each in table for marker in each.markers)
)


def thought_format_of(template: str) -> ThoughtFormat | None:
    return next((each for each in THOUGHT_FORMATS if re.search(each.signature, template)), None)
