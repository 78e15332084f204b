"""What `thinking` and `effort` ask of a template, and how a hidden thought travels in its block's signature."""

from base64 import b64encode
from typing import Any

from relume.answers.formats import thought_format_of
from relume.answers.formats.harmony import HARMONY
from relume.server.apis.anthropic.blocks import ThinkingBlock
from relume.server.apis.anthropic.schemas import CountRequest
from relume.server.cards import ModelCard
from relume.server.chat import reasoning_variables
from relume.server.fields import read_base64

_SIGNATURE_START = "relume1:"  # with the version, since clients store their chats
_EFFORTS = {"xhigh": "high", "max": "high"}  # templates know no more


def thinking_variables(body: CountRequest, card: ModelCard, ignored: list[str]) -> dict[str, Any]:
    """As at Anthropic, a request that does not ask for thinking gets none. `ignored` is given what has no effect."""
    template, thinking, effort = card.chat_template, body.thinking, body.output_config.effort
    effort, is_given = effort and _EFFORTS.get(effort, effort), "thinking" in body.model_fields_set
    unheeded: dict[str, object]
    if thinking.is_on:
        variables = reasoning_variables(template, effort) | {"enable_thinking": True}
        unheeded = {"thinking": "thinking" not in card.capabilities}
    elif thought_format_of(template) is HARMONY:  # gpt-oss always thinks, and was never shown the effort "none"
        variables, unheeded = reasoning_variables(template, effort or "low"), {"thinking": is_given}
    else:
        variables = reasoning_variables(template, "none")
        unheeded = {"thinking": is_given and not variables}
    unheeded["output_config.effort"] = effort and variables.get("reasoning_effort") != effort
    unheeded["thinking.budget_tokens"] = thinking.budget_tokens is not None
    unheeded["thinking.display"] = thinking.display not in ("summarized", "omitted")
    ignored += [name for name in unheeded if unheeded[name]]
    return variables


def signature_of(hidden_thought: str) -> str:
    """It is no secret and proves nothing. It only brings the thought back with the next request."""
    return _SIGNATURE_START + b64encode(hidden_thought.encode()).decode()


def thought_of(block: ThinkingBlock, param: str) -> str:
    """Another server's signature holds nothing that can be read here."""
    if block.thinking or not block.signature.startswith(_SIGNATURE_START):
        return block.thinking
    return read_base64(block.signature.removeprefix(_SIGNATURE_START), f"{param}.signature").decode(errors="replace")
