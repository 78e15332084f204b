"""The fields that chat completions and completions share, as a config and a schema."""

from relume.answers.tools import Schema
from relume.runtime.core import Core
from relume.server.apis.openai.schemas import NO_LIMIT, GenerationRequest
from relume.server.errors import ApiError
from relume.server.limits import check_schema_size
from relume.server.preparation import Preparation
from relume.server.sampling import SAMPLING_FIELDS, sampling_fields
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig


def begin(core: Core, body: GenerationRequest, preparation: Preparation) -> None:
    """Settle what the response's headers say. From here on a stream may have to send them."""
    if body.repeat_last_n != NO_LIMIT:
        if (body.repetition_penalty or core.default_config.repetition_penalty) != 1:
            message = "repeat_last_n is not supported: the penalty covers the whole context; give -1, or leave it out"
            raise ApiError(message, param="repeat_last_n", code="unsupported_parameter")
        preparation.exchange.ignored.append("repeat_last_n")
    preparation.exchange.streaming = body.stream


def token_budget(given: int | None, core: Core) -> int:
    return core.context_length if given is None or given == NO_LIMIT else given


def make_config(
    core: Core,
    body: GenerationRequest,
    max_tokens: int,
    top_logprobs: int | None,
    grammar: str | None,
    echo: bool = False,
) -> GenerationConfig:
    if body.min_tokens > max_tokens:
        raise ApiError(f"min_tokens must be at most max_tokens ({max_tokens})", param="min_tokens")
    config = GenerationConfig(
        **sampling_fields(core.default_config, {name: getattr(body, name) for name in SAMPLING_FIELDS}, body.n),
        max_new_tokens=max_tokens,
        min_new_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        stop_strings=body.stop,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        logprobs=0 if top_logprobs is None else max(1, top_logprobs),
        echo=echo,
        structured_output_config=None if grammar is None else StructuredOutputConfig(grammar=grammar),
    )
    return core.config_for(config)


def answer_schema(body: GenerationRequest) -> Schema | None:
    asked = body.response_format
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise ApiError('response_format needs both type "json_schema" and json_schema', param="response_format")
    if asked.definition is not None and asked.type != "json_object":
        raise ApiError('response_format.schema goes with type "json_object"', param="response_format")
    if (asked.type != "text") + (body.json_schema is not None) + bool(body.grammar) > 1:
        raise ApiError("give only one of response_format, json_schema and grammar", param="response_format")
    if asked.type == "text":
        schema, param = body.json_schema, "json_schema"
    else:
        schema = asked.json_schema.definition if asked.json_schema else asked.definition or {"type": "object"}
        param = "response_format"
    check_schema_size(schema, param)
    return schema
