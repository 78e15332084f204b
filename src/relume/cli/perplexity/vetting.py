"""What the models' headers say of a measurement, so that a mistake costs no download or conversion."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

from relume.loading.options import LoadOptions
from relume.loading.vetting import plan_decoder
from relume.sources.resolve import resolve
from relume.text.long_texts import encode_long_text
from relume.text.spec import read_tokenizer_spec
from relume.text.tokenizer import Tokenizer
from relume.types.errors import ConfigError, ModelError


@dataclass(frozen=True)
class Candidate:
    name: str
    tokenizer: Tokenizer
    context_length: int
    vocab_size: int  # of its logits, with any padding

    @classmethod
    def read(cls, model: str, options: LoadOptions) -> Self:
        source = resolve(model, options.progress, refresh=options.refresh, download=False)
        checkpoint, plan = plan_decoder(source)
        tokenizer = Tokenizer.from_spec(read_tokenizer_spec(source, checkpoint))
        return cls(model, tokenizer, plan.config.context_length, plan.config.vocab_size)

    @property
    def opening(self) -> list[int]:
        """The BOS token, if the model expects one. Some leave it to their chat template, yet are lost without it."""
        tokenizer = self.tokenizer
        bos = tokenizer.get_bos_token_id()
        expected = tokenizer.encode_ids("a")[:1] == [bos] or "bos_token" in tokenizer.chat_template
        return [bos] if expected and bos >= 0 else []


def encode_for_all(candidates: Sequence[Candidate], text: str, most: int | None) -> Sequence[int]:
    """The text's first `most` tokens, by the first model's tokenizer."""
    model, *references = candidates
    for reference in references:
        if difference := _difference(model.tokenizer, reference.tokenizer):
            raise ConfigError(
                f"{model.name} and {reference.name} have different tokenizers ({difference}), so their predictions "
                "cannot be compared; give --against another form of the same model"
            )
    tokens = array("i", islice(encode_long_text(model.tokenizer, text), most))
    for each in candidates:
        if (highest := max([*each.opening, max(tokens, default=0)])) >= each.vocab_size:
            raise ModelError(f"the text needs token {highest}, but {each.name} has only {each.vocab_size:,} tokens")
    return tokens


def _difference(one: Tokenizer, other: Tokenizer) -> str:
    """Added tokens and padding do not count: formats and fine-tunes of one model differ in those."""
    added, sizes = one.added_token_ids | other.added_token_ids, (one.vocab_size, other.vocab_size)
    for token in range(max(sizes)):
        ours, theirs = one.token_bytes(token), other.token_bytes(token)
        if ours == theirs or token in added:
            continue
        if token >= min(sizes):
            return f"of {sizes[0]:,} and {sizes[1]:,} tokens"
        if ours and theirs:
            return "token {} is {!r:.40} and {!r:.40}".format(
                token, *(each.decode(errors="backslashreplace") for each in (ours, theirs))
            )
    return ""
