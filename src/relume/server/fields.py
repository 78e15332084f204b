"""The types of the fields that several APIs have."""

from base64 import b64decode
from string import whitespace
from typing import Annotated

from pydantic import AfterValidator, Field

from relume.server import limits
from relume.server.bodies import LIST, STRING
from relume.server.errors import ApiError

NO_LIMIT = -1  # as llama.cpp's and Ollama's clients write it


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("Input should be greater than or equal to 1, or -1 for no limit")
    return count


Text = Annotated[str, STRING]
TokenIds = Annotated[list[int], Field(max_length=limits.TEXT_CHARACTERS, fail_fast=True), LIST]
TokenCount = Annotated[int, Field(ge=0, lt=2**63)]
TokenLimit = Annotated[int, Field(ge=NO_LIMIT, lt=2**63)]
AnswerLimit = Annotated[TokenLimit, AfterValidator(_not_zero)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOP_STRINGS, fail_fast=True), LIST]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
Temperature = Annotated[float, Field(ge=0, le=2)]
TopP = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**63)]
MinP = Annotated[float, Field(ge=0, lt=1)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)]
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Effort = Annotated[str, Field(max_length=64)]


def read_data_url(url: str, param: str) -> bytes:
    """Only bytes go on from here: a string would be taken for a path."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        message = f"{param} must be like data:image/png;base64,...; this server opens no file and no address"
        raise ApiError(message, param=param)
    return read_base64(data, param)


def read_base64(data: str, param: str) -> bytes:
    try:
        return b64decode(data.encode("ascii").translate(None, whitespace.encode()), validate=True)
    except ValueError as error:
        raise ApiError(f"{param} is not valid base64: {error}", param=param) from None
