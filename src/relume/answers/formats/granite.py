"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": ...}]`. Granite 4 calls as Hermes does."""

from dataclasses import replace

from relume.answers.formats.hermes import THINK
from relume.answers.formats.json_calls import JsonToolFormat

GRANITE_THOUGHT = replace(
    THINK, signature="<think></think>[^<]*<response></response>", answer_tags=("<response>", "</response>")
)

GRANITE = JsonToolFormat(
    signature=r"<\|start_of_role\|>(available_)?tools<\|end_of_role\|>",  # its template writes no calls
    markers=("<|tool_call|>",),
    opener="<|tool_call|>",
    first="[",
    between=", ",
    last="]",
)
