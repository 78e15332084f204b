"""Hermes, Qwen2.5 and Qwen3: `<think>...</think>`, and `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from relume.answers.formats.base import ThoughtFormat
from relume.answers.formats.json_calls import JsonToolFormat

THINK = ThoughtFormat(signature="</?think>", opener="<think>", closer="</think>", markers=("<think>", "</think>"))

HERMES = JsonToolFormat(
    signature=r'<tool_call>\s*\{"name": "probe"',
    markers=("<tool_call>", "</tool_call>"),
    opener="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n",
    closer="</tool_call>",
    between="\n<tool_call>",
)
