"""What embedding and reranking take in any API: checking the inputs, and tokenising them within the budget."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from relume.engine.submission import Submission
from relume.server import limits
from relume.server.errors import ApiError
from relume.server.preparation import Preparation
from relume.server.served import ServedRetriever
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ContextLengthError, InputError

_Input = TypeVar("_Input", bound=str | list[int])

# Bytes of memory.
_INPUT_BYTES = 4096
_TOKEN_BYTES = 64
_VALUE_BYTES = 80  # of a vector, with three copies of its JSON

_LONGEST_TOKEN = 64  # characters, but for runs of white space
_FOREIGN_IDS = (
    "token ids must be this model's own, as /tokenize gives them. "
    "LangChain sends OpenAI's unless check_embedding_ctx_length=False"
)


def prepare_embedding(
    model: ServedRetriever,
    inputs: Sequence[str | list[int]],
    preparation: Preparation,
    truncate: bool | None,
    dimensions: int | None = None,
    role: Literal["query", "document"] | None = None,
    param: str = "input",
) -> list[Submission]:
    """A `truncate` of None follows the operator."""
    retriever, cut = model.retriever, model.truncates if truncate is None else truncate
    if dimensions and dimensions > retriever.dimensions:
        message = f"dimensions is {dimensions}, but this model's vectors have {retriever.dimensions}"
        raise ApiError(message, param="dimensions")
    preparation.expect("vectors", _VALUE_BYTES * len(inputs) * (dimensions or retriever.dimensions))
    frame = retriever.tokenizer.encode_ids("")

    def submission(given: str | list[int]) -> Submission:
        if isinstance(given, list):
            if role:
                raise InputError("token ids take no prompt; leave out input_type, or send text")
            _check_ids(given, frame, retriever.tokenizer.vocab_size)
        return retriever.embedding(given, role, truncate=cut, dimensions=dimensions)

    return _prepare_each(model, inputs, submission, preparation, param)


def prepare_ranking(
    model: ServedRetriever,
    query: str,
    documents: Sequence[str],
    preparation: Preparation,
    truncate: bool | None,
    document_tokens: int | None,
) -> list[Submission]:
    """A limit on `document_tokens` asks for cutting too."""
    retriever = model.retriever
    cut = (model.truncates or bool(document_tokens)) if truncate is None else truncate

    def submission(document: str) -> Submission:
        if document_tokens and document_tokens < retriever.max_length:
            document = _beginning(retriever.tokenizer, document, document_tokens)
        return retriever.pair(query, document, truncate=cut)

    return _prepare_each(model, documents, submission, preparation, "documents", len(query))


def _prepare_each(
    model: ServedRetriever,
    inputs: Sequence[_Input],
    submission_for: Callable[[_Input], Submission],
    preparation: Preparation,
    param: str,
    query_length: int = 0,
) -> list[Submission]:
    """All are checked before the engine gets the first."""
    if (length := query_length + sum(map(len, inputs))) > limits.TEXT_CHARACTERS:
        message = f"the request has {length:,} characters or ids, but the limit is {limits.TEXT_CHARACTERS:,}; split it"
        raise ApiError(message, param=param)
    submissions, held = [], 0
    for index, given in enumerate(inputs):
        preparation.expect_text(query_length + len(given), model.retriever.max_length)
        place = param if len(inputs) == 1 else f"{param}[{index}]"
        try:
            submissions.append(submission := submission_for(given))
            model.engine.check(submission)
        except ContextLengthError as error:
            message = f"{place}{' with the query' * bool(query_length)}: {error}, or serve with --truncate-inputs"
            raise ApiError(message, param=place, code="context_length_exceeded") from None
        except InputError as error:
            raise ApiError(f"{place}: {error}", param=place) from None
        preparation.expect("tokens", held := held + _INPUT_BYTES + _TOKEN_BYTES * len(submission.tokens))
    preparation.expect("text", 0)
    return submissions


def _check_ids(tokens: list[int], frame: list[int], vocab_size: int) -> None:
    """Another tokenizer's ids would give a vector that means nothing. They lack the special tokens around a text."""
    if not tokens:
        raise InputError("it is empty; give at least one token")
    if not 0 <= min(tokens) <= max(tokens) < vocab_size:
        raise InputError(f"an id is outside the vocabulary, which ends at {vocab_size - 1}; {_FOREIGN_IDS}")
    if frame and tokens[0] != frame[0] and tokens[-1] != frame[-1]:
        raise InputError(f"it lacks the special tokens {frame} that frame a text; {_FOREIGN_IDS}")


def _beginning(tokenizer: Tokenizer, text: str, tokens: int) -> str:
    """As much of the text as has at most so many tokens."""

    def count(length: int) -> int:
        return len(tokenizer.encode_ids(tokenizer.escape_control_tokens(text[:length]), add_special_tokens=False))

    if count(longest := min(len(text), _LONGEST_TOKEN * tokens)) <= tokens:
        return text[:longest]
    return text[: bisect_right(range(longest), tokens, key=count) - 1]
