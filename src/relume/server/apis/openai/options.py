"""The fields that chat completions and completions share, as a config and a schema."""

from relume.answers.tools import Schema
from relume.runtime.core import Core
from relume.server.apis.openai.schemas import GenerationRequest, ResponseFormat
from relume.server.errors import ApiError
from relume.server.limits import check_schema_size
from relume.server.sampling import SAMPLING_FIELDS, sampling_fields
from relume.types.generation_config import GenerationConfig
from relume.types.structured_output import StructuredOutputConfig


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


def answer_schema(asked: ResponseFormat) -> Schema | None:
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise ApiError('response_format needs both type "json_schema" and json_schema', param="response_format")
    if asked.json_schema is None:
        return {"type": "object"} if asked.type == "json_object" else None
    check_schema_size(asked.json_schema.definition, "response_format")
    return asked.json_schema.definition
