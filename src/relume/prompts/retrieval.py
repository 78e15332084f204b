"""From a text, or a query and a document, to the tokens that an embedder or a reranker reads."""

from collections.abc import Sequence

from relume.models.encoder import Text
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ContextLengthError, InputError
from relume.types.settings import brief

# The question that Qwen3-Reranker was trained to answer.
QUESTION_START = "<|im_start|>system\n"
_BEFORE = (
    f"{QUESTION_START}Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_BETWEEN = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"
_AFTER = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

_USUAL_TOKEN, _LONGEST_TOKEN = 8, 128  # characters, on average over a text
_MARGIN = 256  # tokens. Near a cut they differ from those of the whole text


class RetrievalPrompter:
    """In each method, what has over `limit` tokens is refused or, with `cut`, loses its end."""

    def __init__(self, tokenizer: Tokenizer, lower_case: bool, allow_control_tokens: bool) -> None:
        self._tokenizer, self._lower_case, self._allow_control_tokens = tokenizer, lower_case, allow_control_tokens

    def single(self, prompt: str, text: object, limit: int, cut: bool) -> Text:
        return self._encode([_checked(prompt) + _checked(text)], limit, cut)

    def given(self, tokens: Sequence[int], limit: int, cut: bool) -> Text:
        """A cut spares a special token at the end."""
        _refuse_overflow(len(tokens), limit, cut)
        if len(tokens) > limit and tokens[-1] in self._tokenizer.control_token_ids:
            return Text([*tokens[: limit - 1], tokens[-1]])
        return Text(tokens[:limit])

    def prompt_length(self, prompt: str, limit: int) -> int:
        """With the special tokens before it, but not the one after it."""
        tokens = self._encode([prompt], limit, cut=True).tokens
        return len(tokens) - (bool(tokens) and tokens[-1] in self._tokenizer.control_token_ids)

    def pair(self, prompt: str, query: str, document: str, limit: int, cut: bool) -> Text:
        """As a cross-encoder takes them. The longer of the two is cut first."""
        return self._encode([_checked(prompt) + _checked(query), _checked(document)], limit, cut)

    def question(self, instruction: str, query: str, document: str, limit: int, cut: bool) -> Text:
        """For a decoder that answers yes or no. A cut spares the template."""
        before, after = (self._tokenizer.encode_ids(text, False) for text in (_BEFORE, _AFTER))
        if (framing := len(before) + len(after)) >= limit:
            raise InputError(f"max_length is {limit}, but the reranker's template alone takes {framing}; raise it")
        body = _BETWEEN.format(_checked(instruction) or _INSTRUCTION, _checked(query), _checked(document))
        body = self._enough(body, limit, cut)
        body = body if self._allow_control_tokens else self._tokenizer.escape_control_tokens(body)
        tokens = self._tokenizer.encode_ids(body, False)
        _refuse_overflow(framing + len(tokens), limit, cut)
        return Text(before + tokens[: limit - framing] + after)

    def written_question(self, query: str, document: str, limit: int, cut: bool) -> Text:
        """As `question`, where the caller has written the template into the two texts."""
        tokens = self._tokenizer.encode_ids(self._enough(_checked(query) + _checked(document), limit, cut), False)
        _refuse_overflow(len(tokens), limit, cut)
        if len(tokens) > limit and document.endswith(_AFTER):
            after = self._tokenizer.encode_ids(_AFTER, False)[-limit:]
            return Text(tokens[: limit - len(after)] + after)
        return Text(tokens[:limit])

    def _encode(self, texts: Sequence[str], limit: int, cut: bool) -> Text:
        texts = [self._enough(text, limit, cut) for text in texts]
        texts = [text.lower() for text in texts] if self._lower_case else texts
        tokens, types = self._tokenizer.encode_with_types(texts, limit if cut else None, self._allow_control_tokens)
        _refuse_overflow(len(tokens), limit, cut)
        return Text(tokens, types.index(1) if len(texts) > 1 and 1 in types else 0)

    def _enough(self, text: str, limit: int, cut: bool) -> str:
        """All of the text, or a beginning that is clearly too long by itself. Tokenising takes much memory."""
        length, most = _USUAL_TOKEN * (limit + _MARGIN), _LONGEST_TOKEN * (limit + _MARGIN)
        if len(text) > most and not cut:
            raise ContextLengthError(
                f"the input has {len(text)} characters, but the maximum is {limit} tokens and {most} characters; "
                "shorten it, or set truncate to have it cut"
            )
        while 2 * length < min(len(text), most):
            if len(self._tokenizer.encode_ids(text[:length], False)) > limit + _MARGIN:
                return text[:length]
            length *= 2
        return text[:most]


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"expected a text, not {brief(text)}")
    return text


def _refuse_overflow(tokens: int, limit: int, cut: bool) -> None:
    if tokens > limit and not cut:
        count = f"over {limit + _MARGIN}" if tokens > limit + _MARGIN else tokens
        raise ContextLengthError(
            f"the input has {count} tokens, but the maximum is {limit}; shorten it, or set truncate to have it cut"
        )
