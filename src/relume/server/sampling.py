"""What a request's sampling options mean, in whichever API they come."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

from relume.text.tokenizer import Tokenizer
from relume.types.generation_config import GenerationConfig

SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


def sampling_fields(defaults: GenerationConfig, given: Mapping[str, float | None], samples: int) -> dict[str, Any]:
    """Fields of a config. What is not given follows the model's defaults. As at OpenAI, the default is to sample."""
    fields: dict[str, Any] = {name: getattr(defaults, name) for name in SAMPLING_FIELDS}
    fields |= {name: value for name, value in given.items() if value is not None}
    fields |= {"do_sample": True, "top_k": max(0, fields["top_k"]), "num_return_sequences": samples}
    if 0 in (fields["temperature"], fields["top_p"]):
        # Only sampling has several sequences, and sampling from one token is greedy.
        fields |= {"do_sample": samples > 1, "top_k": 1, "temperature": 1.0, "top_p": 1.0}
    return fields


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
