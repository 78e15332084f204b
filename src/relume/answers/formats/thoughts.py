"""The families that mark a thought otherwise than with `<think>`."""

from relume.answers.formats.base import ThoughtFormat
from relume.text import markers

GEMMA_THOUGHT = ThoughtFormat(
    signature=r"<\|channel>", opener="<|channel>thought", closer="<channel|>", markers=markers.GEMMA_THOUGHT
)

MISTRAL_THOUGHT = ThoughtFormat(
    signature=r"\[THINK\]", opener="[THINK]", closer="[/THINK]", markers=markers.MISTRAL_THOUGHT
)

HARMONY = ThoughtFormat(  # gpt-oss
    signature=r"<\|channel\|>analysis",
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    markers=markers.HARMONY,
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)
