"""Nemotron Nano 2: `<TOOLCALL>[{"name": ..., "arguments": ...}]</TOOLCALL>`. Nemotron 3 writes Qwen's XML."""

from relume.answers.formats.json_calls import JsonToolFormat

NEMOTRON = JsonToolFormat(
    signature=r'<TOOLCALL>\[\{"name": "probe"',
    markers=("<TOOLCALL>", "</TOOLCALL>"),
    opener="<TOOLCALL>",
    closer="</TOOLCALL>",
    first="[",
    between=", ",
    last="]</TOOLCALL>",
)
