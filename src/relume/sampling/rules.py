"""A generation config, checked against a model and a prompt."""

from collections.abc import Sequence

import numpy as np

from relume.sampling.stop_strings import StopStrings
from relume.types.errors import ConfigError, InputError
from relume.types.generation_config import GenerationConfig
from relume.types.settings import MAX

MAX_LOGPROBS = 100


class Rules:
    """What all the sequences of one request obey."""

    def __init__(
        self,
        config: GenerationConfig,
        prompt: list[int],
        vocab_size: int,
        context_length: int,
        trim: bool = True,
        suppressed: Sequence[int] = (),
    ) -> None:
        """`suppressed` are the tokens that the model's makers forbid. A logit_bias for one takes its place."""
        _check(config, len(prompt), vocab_size)
        self.config, self.prompt = config, prompt
        asked = config.max_length - len(prompt) if config.max_new_tokens == MAX else config.max_new_tokens
        self.budget = min(asked, context_length - len(prompt))
        self.stop_ids = [] if config.ignore_eos else sorted(config.stop_token_ids)
        strings = tuple(config.stop_strings)
        self.stop_strings = StopStrings(strings, config.include_stop_str_in_output, trim) if strings else None
        bias = dict.fromkeys(suppressed, -np.inf) | config.logit_bias
        self.biased_ids = np.array(list(bias), np.intp)
        # A bias may be minus infinity, but must not overflow to plus infinity.
        self.biases = np.array([min(b, 1e30) if b > -1e30 else -np.inf for b in bias.values()], np.float32)


def _check(config: GenerationConfig, prompt_length: int, vocab_size: int) -> None:
    if prompt_length >= config.max_length:
        raise InputError(
            f"the prompt has {prompt_length} tokens, which leaves no room under max_length ({config.max_length}); "
            "shorten the prompt or raise max_length"
        )
    if config.logprobs > MAX_LOGPROBS:
        raise ConfigError(f"logprobs must be at most {MAX_LOGPROBS}, not {config.logprobs}")
    for name in ("stop_token_ids", "logit_bias"):
        if (token := max(getattr(config, name), default=0)) >= vocab_size:
            raise ConfigError(f"{name} holds the token id {token}, but the model's ids end at {vocab_size - 1}")
