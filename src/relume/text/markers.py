"""The control tokens that structure a family's answers, known by their text, since files often do not say.

A group counts only in a vocabulary that has all of it: `<|end|>` and `<|user|>` mean other things to Phi-3.
"""

from collections.abc import Container, Iterable

HARMONY_ENDS = ("<|return|>", "<|call|>")  # gpt-oss
HARMONY = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
GEMMA_THOUGHT = ("<|channel>", "<channel|>")
MISTRAL_THOUGHT = ("[THINK]", "[/THINK]")
THINK = ("<think>", "</think>")

_GEMMA_ENDS = ("<turn|>", "<|tool_response>")
_GEMMA_CALL = ("<|tool_call>", "<tool_call|>", '<|"|>', "<tool_response|>")
_GLM_ENDS = ("<|user|>", "<|observation|>")  # its turns have no closer: an answer ends by opening the next


def answer_ends(tokens: Container[str]) -> list[str]:
    """The tokens with which the model hands over to the user or to a tool."""
    return _whole_groups((HARMONY_ENDS, _GEMMA_ENDS, _GLM_ENDS), tokens)


def shown_markers(control_tokens: Container[str]) -> list[str]:
    """The control tokens that decoded text keeps. Without them, a thought would run into its answer."""
    return _whole_groups((HARMONY, GEMMA_THOUGHT, _GEMMA_CALL, MISTRAL_THOUGHT, THINK), control_tokens)


def always_control(tokens: Container[str]) -> list[str]:
    """Converters type these as user-defined to have them shown, which would also let any message write them."""
    return _whole_groups((HARMONY, GEMMA_THOUGHT, _GEMMA_CALL, ("<|turn>", "<turn|>")), tokens)


def _whole_groups(groups: Iterable[tuple[str, ...]], tokens: Container[str]) -> list[str]:
    return [text for group in groups if all(each in tokens for each in group) for text in group]
