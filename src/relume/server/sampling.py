"""What a request's sampling options mean, in whichever API they come."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from relume.runtime.core import Core
from relume.server.errors import ApiError
from relume.server.fields import NO_LIMIT
from relume.text.tokenizer import Tokenizer
from relume.types.generation_config import GenerationConfig
from relume.types.settings import MAX
from relume.types.structured_output import StructuredOutputConfig

SAMPLER_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True)
class Sampling:
    """What is None follows the model's defaults. As at OpenAI, the default is to sample."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_window: int = NO_LIMIT
    seed: int | None = None
    max_tokens: int | None = None  # None and NO_LIMIT are the rest of the context
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    samples: int = 1
    top_logprobs: int | None = None  # None for no log-probabilities at all
    share_prefix: bool = True  # whether the prefix cache may serve it
    own_grammar: bool = False  # whether the client wrote the grammar; any other is made from its schemas

    def config(self, core: Core, grammar: str | None = None, echo: bool = False) -> GenerationConfig:
        max_tokens = core.context_length if self.max_tokens in (None, NO_LIMIT) else self.max_tokens
        assert max_tokens is not None
        if self.min_tokens > max_tokens:
            raise ApiError(f"min_tokens must be at most max_tokens ({max_tokens})", param="min_tokens")
        config = GenerationConfig(
            **self._sampler(core.default_config),
            repetition_window=MAX if self.repetition_window == NO_LIMIT else self.repetition_window,
            max_new_tokens=max_tokens,
            min_new_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop_strings={self.stop} if isinstance(self.stop, str) else set(self.stop),
            logit_bias=dict(self.logit_bias),
            logprobs=0 if self.top_logprobs is None else max(1, self.top_logprobs),
            echo=echo,
            structured_output_config=None if grammar is None else StructuredOutputConfig(grammar=grammar),
        )
        return core.config_for(config)

    def _sampler(self, defaults: GenerationConfig) -> dict[str, Any]:
        fields = {name: getattr(defaults if getattr(self, name) is None else self, name) for name in SAMPLER_FIELDS}
        fields |= {"do_sample": True, "top_k": max(0, fields["top_k"]), "num_return_sequences": self.samples}
        if 0 in (fields["temperature"], fields["top_p"]):
            # Only sampling has several sequences, and sampling from one token is greedy.
            fields |= {"do_sample": self.samples > 1, "top_k": 1, "temperature": 1.0, "top_p": 1.0}
        return fields


def asked_top_logprobs(logprobs: bool, top_logprobs: int) -> int | None:
    if top_logprobs and not logprobs:
        raise ApiError("top_logprobs needs logprobs set to true", param="top_logprobs")
    return top_logprobs if logprobs else None


def choose_seed(given: int | None) -> int:
    """-1 is how llama.cpp's clients ask for a random one."""
    return secrets.randbits(64) if given is None or given == -1 else given % 2**64


def control_tokens_among(stop_strings: Iterable[str], tokenizer: Tokenizer) -> list[int]:
    """Unless the decoder shows them, those stop strings can never match."""
    return [
        token
        for string in stop_strings
        for token in tokenizer.encode_ids(string, add_special_tokens=False)
        if token in tokenizer.control_token_ids and tokenizer.token_bytes(token) == string.encode()
    ]
