"""Hermes, Qwen2.5, Qwen3 and Granite 4: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, and `<think>`."""

from relume.answers.formats.base import ThoughtFormat
from relume.answers.formats.json_calls import JsonToolFormat

THINK = ThoughtFormat(signature="</?think>", opener="<think>", closer="</think>", markers=("<think>", "</think>"))

HERMES = JsonToolFormat(
    signature=r'<tool_call>\s*\{"name": "probe"',
    markers=("<tool_call>", "</tool_call>"),
    opener="<tool_call>",
    closer="</tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
