"""Qwen3-Coder, Qwen3.5, Nemotron 3 and LFM3, each tag and value on a line of its own:

`<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>`
"""

from relume.answers.formats.tagged import TaggedFormat

QWEN_XML = TaggedFormat(
    signature=r"<tool_call>\s*<function=probe>",
    markers=("<tool_call>", "</tool_call>"),
    opener="<tool_call>",
    second_opener="<function=",
    name_closer=">",
    key_opener="<parameter=",
    key_closer=">",
    padding="\n",
    value_closer="</parameter>",
    inner_closer="</function>",
    closer="</tool_call>",
    calls_in_thought=True,
)
