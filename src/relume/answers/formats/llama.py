"""Llama 3: `{"name": ..., "parameters": ...}`, at the start of an answer or after `<|python_tag|>`."""

from relume.answers.formats.json_calls import JsonToolFormat

LLAMA = JsonToolFormat(
    signature=r'\{"name": "probe", "parameters": \{"x"',
    markers=("<|python_tag|>",),
    opener="<|python_tag|>",
    bare=True,
    head='{"name": "NAME", "parameters": ',
)
