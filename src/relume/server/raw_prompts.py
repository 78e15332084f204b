"""A prompt without a chat template, in any API: a text or tokens to continue, or a gap in code to fill."""

from collections.abc import Sequence

from relume.prompts.infill import Snippet, encode_infill
from relume.prompts.prompt import Prompt
from relume.runtime.core import Core
from relume.server import limits
from relume.server.preparation import Preparation
from relume.server.sampling import control_tokens_among
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.generation_config import GenerationConfig


def encode_raw(
    core: Core,
    prompts: Sequence[str | list[int]],
    preparation: Preparation,
    suffix: str | None = None,
    snippets: Sequence[Snippet] = (),
    param: str = "prompt",
) -> list[Prompt]:
    """With a `suffix`, even an empty one, each text is what comes before a gap."""
    around = len(suffix or "") + sum(len(name) + len(text) for name, text in snippets)
    characters = sum(len(given) + around for given in prompts if isinstance(given, str))
    limits.check_text_length(characters, core.context_length, param)
    preparation.expect_text(characters, core.context_length * len(prompts))
    encoded = []
    for given in prompts:
        preparation.go_on()
        with limits.reporting_overflow(param):
            if suffix is not None and isinstance(given, str):
                prompt = encode_infill(core.tokenizer, given, suffix, snippets, core.context_length)
            else:
                prompt = core.encode(given, templated=False)
        limits.check_prompt(prompt.tokens, core.context_length, core.tokenizer.vocab_size, param)
        encoded.append(prompt)
    return encoded


def raw_decoder(tokenizer: Tokenizer, config: GenerationConfig) -> IncrementalDecoder:
    """The answer goes on with the prompt's text, so it keeps its first space."""
    return IncrementalDecoder(tokenizer, shown=control_tokens_among(config.stop_strings, tokenizer), mid_text=True)
