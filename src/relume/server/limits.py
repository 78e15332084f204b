"""The most that one request may bring, and how long it may take."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relume.server.errors import ApiError
from relume.types.errors import ContextLengthError

HEAD_BYTES = 2**16  # of the request's line and headers
BODY_BYTES = 32 * 2**20
BODY_VALUES = 2**19
BODY_VALUES_WITH_TOKENS = 2**22
BODY_STRUCTURES = 2**19  # the strings, lists and objects in it
UNKNOWN_FIELDS = 256  # different ones
TEXT_CHARACTERS = 2**21  # of all prompts or messages: about half a million tokens
MESSAGES = 4096
SAMPLES = 128  # `n`
SEQUENCES = 256  # `n` times the number of prompts
TOP_LOGPROBS = 20
STOP_STRINGS = 64
STOP_CHARACTERS = 256  # of each
TOOLS = 512  # an agent with a few MCP servers has over a hundred
SCHEMA_CHARACTERS = 2**18  # of the response format, and of all tools together
POOLED_INPUTS = 2048  # texts to embed, or documents to rank
PICTURES = 128  # an agent sends all its screenshots again with each turn

HEAD_SECONDS = 90  # from connecting or the last answer to the end of the next headers; longer than an idle connection
UPLOAD_SECONDS = 30  # how far a body may fall behind the least rate
UPLOAD_BYTES_PER_SECOND = 2**14
PREPARATION_SECONDS = 60
SLOW_PREPARATIONS = 4  # at once
KEEP_ALIVE_SECONDS = 4  # a stream is silent for less than twice this
READ_SECONDS = 120  # in which a client must take some of what waits for it


def json_length(value: Any, limit: int) -> int:
    """Its characters as JSON, without any bytes in it. Counting stops once they are over the limit.

    Writing millions of numbers would take seconds in which no other thread runs, so a low estimate comes first.
    """
    least, left = 0, [value]
    while left:
        if isinstance(item := left.pop(), str | list | dict):
            least += len(item) * (1 if isinstance(item, str) else 2)  # brackets, and ", " between members
        elif isinstance(item, int | float):
            least += item.bit_length() // 4 if isinstance(item, int) else 2
        if least > limit:
            return least
        if isinstance(item, list | dict):
            left += item.values() if isinstance(item, dict) else item
    return len(json.dumps(value, ensure_ascii=False, default=lambda picture: None))


def check_schema_size(value: Any, param: str) -> int:
    """Returns its characters."""
    if (size := json_length(value, SCHEMA_CHARACTERS)) > SCHEMA_CHARACTERS:
        message = f"{param} takes {size:,} characters or more, but the limit is {SCHEMA_CHARACTERS:,}; shorten it"
        raise ApiError(message, param=param)
    try:
        json.dumps(value, allow_nan=False)  # 1e999 is valid JSON, but could not be written again
    except ValueError:
        raise ApiError(f"{param} has a number that is too large for a float; make it smaller", param=param) from None
    return size


def check_text_length(characters: int, context_length: int, param: str) -> None:
    """Spares the tokenizer what no context could hold."""
    if characters > TEXT_CHARACTERS:
        message = (
            f"the text has {characters:,} characters or more, but the limit is {TEXT_CHARACTERS:,} "
            f"and the context holds {context_length} tokens; shorten it"
        )
        raise ApiError(message, param=param, code="context_length_exceeded")


@contextmanager
def reporting_overflow(param: str) -> Iterator[None]:
    """A text that is far too long is refused while it is encoded."""
    try:
        yield
    except ContextLengthError as error:
        raise ApiError(str(error), param=param, code="context_length_exceeded") from error


def check_prompt(tokens: list[int], context_length: int, vocab_size: int, param: str) -> None:
    """The engine would refuse these too, but only after it had begun the request's earlier prompts."""
    if not tokens:
        raise ApiError("a prompt is empty; give at least one token", param=param)
    if len(tokens) > context_length:
        message = (
            f"the prompt has {len(tokens)} tokens, but the maximum context length is {context_length} tokens; "
            "shorten the prompt"
        )
        raise ApiError(message, param=param, code="context_length_exceeded")
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocab_size:
            raise ApiError(
                f"token id {token} is outside the vocabulary, whose ids end at {vocab_size - 1}", param=param
            )
