"""Fill-in-the-middle: a prompt whose answer is the code between a prefix and a suffix."""

from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

from relume.prompts.prompt import Prompt
from relume.text.tokenizer import Tokenizer
from relume.types.errors import InputError


class Snippet(NamedTuple):
    """Code from elsewhere in the project."""

    filename: str
    text: str


def encode_infill(
    tokenizer: Tokenizer, prefix: str, suffix: str, snippets: Sequence[Snippet] = (), context_length: int | None = None
) -> Prompt:
    """No text can spell a control token. With `context_length`, one that is far too long is refused early.

    The answer goes on from the prefix, so its decoder must be `mid_text`.
    """
    if not (own := tokenizer.infill_token_ids):
        raise InputError(
            "this model has no fill-in-the-middle tokens, so it cannot write up to a suffix; "
            "use a code model such as Qwen2.5-Coder, or complete the prefix alone"
        )
    started = perf_counter()
    tokenizer.refuse_overflow(
        tokenizer.escape_control_tokens("".join([*map("".join, snippets), prefix, suffix])), context_length
    )
    before, after = [own["prefix"], *_plain(tokenizer, prefix)], [own["suffix"], *_mid_text(tokenizer, suffix)]
    gap = [*before, *after, own["middle"]] if "middle" in own else [*after, *before]
    bos = [token for token in tokenizer.encode_ids("")[:1] if token == tokenizer.get_bos_token_id()]
    opening = bos + _project(tokenizer, snippets)
    return Prompt(
        opening + gap,
        boundaries=[len(opening)] if snippets else (),
        stop_token_ids=frozenset(own.values()),  # after its middle, a model may begin another file or gap
        tokenization=perf_counter() - started,
    )


def _project(tokenizer: Tokenizer, snippets: Sequence[Snippet]) -> list[int]:
    """As a repository's files in training, if the model has a token for those. The edited file comes last."""
    own = tokenizer.infill_token_ids
    if not snippets or "file" not in own:
        return _plain(tokenizer, "".join(f"{each.text}\n\n" for each in snippets))
    tokens = [own["repository"], *_mid_text(tokenizer, "project\n")] if "repository" in own else []
    for filename, text in [*snippets, Snippet("current", "")]:
        tokens += [own["file"], *_mid_text(tokenizer, f"{filename}\n{text}")]
    return tokens


def _plain(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode_ids(tokenizer.escape_control_tokens(text), add_special_tokens=False)


def _mid_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Without the space that SentencePiece puts before a text: a newline takes it, and is then left out."""
    if not tokenizer.adds_space_prefix:
        return _plain(tokenizer, text)
    lead, tokens = _plain(tokenizer, "\n"), _plain(tokenizer, "\n" + text)
    return tokens[len(lead) :] if tokens[: len(lead)] == lead else _plain(tokenizer, text)
