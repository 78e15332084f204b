"""GLM 4.5 and later: `<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>`."""

from relume.answers.formats.tagged import TaggedFormat

GLM = TaggedFormat(
    signature=r"<tool_call>probe\s*<arg_key>x</arg_key>\s*<arg_value>",
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    opener="<tool_call>",
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    value_opener="<arg_value>",
    value_closer="</arg_value>",
    closer="</tool_call>",
    calls_in_thought=True,
)
