"""The fields that /api/chat and /api/generate share."""

from typing import Any

from relume.answers.tools import Schema
from relume.server.apis.ollama.schemas import AnswerRequest
from relume.server.cards import ModelCard
from relume.server.chat import reasoning_variables
from relume.server.errors import ApiError
from relume.server.limits import check_schema_size
from relume.server.sampling import Sampling, asked_top_logprobs
from relume.server.served import ServedModel
from relume.types.generation_config import GenerationConfig

_OLLAMAS_SAMPLER = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}


def read_sampling(body: AnswerRequest, model: ServedModel, ignored: list[str]) -> Sampling:
    options = body.options
    if options.num_ctx not in (None, model.core.context_length):
        ignored.append("options.num_ctx")
    given = options.model_dump(include={*_OLLAMAS_SAMPLER, "min_p", "seed", "stop"}, exclude_none=True)
    return Sampling(
        **_default_sampler(model) | given,
        repetition_penalty=options.repeat_penalty,
        repetition_window=options.repeat_last_n,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        max_tokens=options.num_predict,
        top_logprobs=asked_top_logprobs(body.logprobs, body.top_logprobs),
    )


def answer_schema(body: AnswerRequest) -> Schema | None:
    if isinstance(body.format, str):
        return {"type": "object"} if body.format else None
    check_schema_size(body.format, "format")
    return body.format


def check_thinking(body: AnswerRequest, card: ModelCard) -> None:
    if body.think and "thinking" not in card.capabilities:  # in Ollama's words, which clients look for
        raise ApiError(f'"{card.name}" does not support thinking; leave think out', param="think")


def thinking_variables(body: AnswerRequest, model: ServedModel, ignored: list[str]) -> dict[str, Any]:
    """For the chat template."""
    template = model.core.tokenizer.chat_template
    if body.think is None:
        return {}
    if not body.think:
        variables = reasoning_variables(template, "none")
        ignored += ["think"] * (not variables)
        return variables
    if body.think is True:
        return {"enable_thinking": True}
    effort = reasoning_variables(template, "high" if body.think == "max" else body.think)
    ignored += ["think"] * ("reasoning_effort" not in effort)
    return effort | {"enable_thinking": True}


def _default_sampler(model: ServedModel) -> dict[str, Any]:
    """Ollama's, unless the model has its own. Its users send none, and a small model rambles without one."""
    own, plain = model.core.default_config, GenerationConfig()
    return {} if any(getattr(own, name) != getattr(plain, name) for name in _OLLAMAS_SAMPLER) else _OLLAMAS_SAMPLER
