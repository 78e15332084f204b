"""What a route makes of a request's body: prompts for the engine, and the shape of their answers."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from relume.prompts.inputs import Prompt
from relume.runtime.core import Core
from relume.server import limits
from relume.server.errors import ApiError
from relume.server.schemas import Generation
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.generation_config import GenerationConfig
from relume.types.results import GenerationOutput
from relume.types.structured_output import StructuredOutputConfig

_LEAST_LOG_PROB = -9999.0  # JSON has no infinity


class Choice(Protocol):
    """One sequence. Both methods give items of `choices`, without the index."""

    def pieces(self, output: GenerationOutput) -> list[dict[str, Any]]:
        """For a stream, from what is new: one for each chunk to send."""

    def whole(self, output: GenerationOutput) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Task:
    body: Generation
    prompts: list[Prompt]
    config: GenerationConfig
    decoder: IncrementalDecoder
    new_choice: Callable[[Prompt], Choice]
    id_prefix: str
    whole_object: str
    chunk_object: str


def make_config(
    core: Core, body: Generation, max_tokens: int, top_logprobs: int | None, grammar: str | None, echo: bool = False
) -> GenerationConfig:
    """What the body leaves open follows the model's defaults. As at OpenAI, the default is to sample."""
    if body.min_tokens > max_tokens:
        raise ApiError(f"min_tokens must be at most max_tokens ({max_tokens})", param="min_tokens")
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
    fields = {name: getattr(core.default_config if getattr(body, name) is None else body, name) for name in names}
    fields |= {"do_sample": True, "top_k": max(0, fields["top_k"])}
    if 0 in (fields["temperature"], fields["top_p"]):
        # Only sampling has several sequences, and sampling from one token is greedy.
        fields |= {"do_sample": body.n > 1, "top_k": 1, "temperature": 1.0, "top_p": 1.0}
    config = GenerationConfig(
        **fields,
        max_new_tokens=max_tokens,
        min_new_tokens=body.min_tokens,
        ignore_eos=body.ignore_eos,
        stop_strings=body.stop,
        num_return_sequences=body.n,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        logprobs=0 if top_logprobs is None else max(1, top_logprobs),
        echo=echo,
        structured_output_config=None if grammar is None else StructuredOutputConfig(grammar=grammar),
    )
    return core.config_for(config)


def stop_tokens(tokenizer: Tokenizer, body: Generation) -> list[int]:
    """The control tokens that are named as stop strings. Unless the decoder shows them, those can never match."""
    strings = [body.stop] if isinstance(body.stop, str) else body.stop
    return [
        token
        for string in strings
        for token in tokenizer.encode_ids(string, add_special_tokens=False)
        if token in tokenizer.control_token_ids and tokenizer.token_bytes(token) == string.encode()
    ]


def choose_seed(body: Generation) -> int:
    return secrets.randbits(64) if body.seed is None else body.seed % 2**64


def check_text_length(core: Core, characters: int, param: str) -> None:
    """Spares the tokenizer what no context could hold."""
    if characters > limits.TEXT_CHARACTERS:
        message = (
            f"the text has {characters:,} characters, but the limit is {limits.TEXT_CHARACTERS:,} "
            f"and the context holds {core.context_length} tokens; shorten it"
        )
        raise ApiError(message, param=param, code="context_length_exceeded")


def check_prompt(core: Core, tokens: list[int], param: str) -> None:
    """The engine would refuse these too, but only after it had begun the request's earlier prompts."""
    if not tokens:
        raise ApiError("a prompt is empty; give at least one token", param=param)
    if len(tokens) > core.context_length:
        message = (
            f"the prompt has {len(tokens)} tokens, but the maximum context length is {core.context_length} tokens; "
            "shorten the prompt"
        )
        raise ApiError(message, param=param, code="context_length_exceeded")
    size = core.tokenizer.vocab_size
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < size:
            raise ApiError(f"token id {token} is outside the vocabulary, whose ids end at {size - 1}", param=param)


def token_text(data: bytes) -> str:
    """A token that is not whole characters is spelt as at OpenAI, so that no two look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(log_prob: float) -> float:
    return max(log_prob, _LEAST_LOG_PROB)
