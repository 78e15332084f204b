"""The fields that chat completions and completions share, as a config and a schema."""

from relume.answers.grammars import schema_grammar
from relume.answers.tools import Schema
from relume.server.apis.openai.schemas import GenerationRequest
from relume.server.errors import ApiError
from relume.server.limits import check_schema_size
from relume.server.preparation import Preparation
from relume.server.sampling import SAMPLER_FIELDS, Sampling
from relume.server.served import ServedModel


def begin(body: GenerationRequest, preparation: Preparation) -> ServedModel:
    """From here on a stream may have to send its headers."""
    preparation.exchange.streaming = body.stream
    return preparation.model(body.model)


def read_sampling(body: GenerationRequest, max_tokens: int | None, top_logprobs: int | None) -> Sampling:
    return Sampling(
        **{name: getattr(body, name) for name in SAMPLER_FIELDS},
        repetition_window=body.repeat_last_n,
        seed=body.seed,
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        stop=body.stop,
        ignore_eos=body.ignore_eos,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        samples=body.n,
        top_logprobs=top_logprobs,
        share_prefix=body.cache_prompt,
        own_grammar=bool(body.grammar),
    )


def raw_grammar(body: GenerationRequest) -> str | None:
    """For an answer that is not a chat's."""
    schema = answer_schema(body)
    return body.grammar or (None if schema is None else schema_grammar(schema))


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
