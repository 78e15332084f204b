"""/v1/completions: text is continued as it is written, up to a `suffix` if it has one."""

from copy import copy
from itertools import accumulate, islice
from typing import Any

from relume.prompts.prompt import Prompt
from relume.server import limits
from relume.server.apis.openai.choices import ChoicesWriter, ObjectNames, token_text
from relume.server.apis.openai.options import begin, raw_grammar, read_sampling
from relume.server.apis.openai.schemas import CompletionRequest
from relume.server.errors import ApiError
from relume.server.generation import Generation, finite
from relume.server.preparation import Preparation
from relume.server.raw_prompts import encode_raw, raw_decoder
from relume.text.incremental import IncrementalDecoder
from relume.text.tokenizer import Tokenizer
from relume.types.results import GenerationOutput

_NAMES = ObjectNames(id_prefix="cmpl", whole="text_completion", chunk="text_completion")


def completion_generation(body: CompletionRequest, preparation: Preparation) -> Generation:
    model = begin(body, preparation)
    core, tokenizer = model.core, model.core.tokenizer
    if body.best_of not in (None, body.n):
        raise ApiError("best_of is not supported; leave it out", param="best_of", code="unsupported_parameter")
    if not (body.max_tokens or body.echo):
        raise ApiError("max_tokens must be at least 1 unless echo is set", param="max_tokens")
    given: Any = body.prompt
    inputs = given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    if len(inputs) * body.n > limits.SEQUENCES:
        message = f"{len(inputs)} prompts with n={body.n} are over the limit of {limits.SEQUENCES} answers; send fewer"
        raise ApiError(message, param="prompt")
    if body.suffix and (body.echo or not all(isinstance(each, str) for each in inputs)):
        raise ApiError("suffix goes with a prompt that is text, and without echo", param="suffix")
    prompts = encode_raw(core, inputs, preparation, body.suffix or None)
    sampling = read_sampling(body, body.max_tokens, body.logprobs)
    config = sampling.config(core, raw_grammar(body), body.echo)

    decoder = raw_decoder(tokenizer, config)
    choices = []
    for each, prompt in zip(inputs, prompts, strict=True):
        # Whether a first BOS token would be the tokenizer's addition.
        framed = isinstance(each, str) and not each.startswith(tokenizer.get_bos_token())
        preparation.go_on()
        first = CompletionChoice(tokenizer, decoder.copy(), body, prompt, framed)
        choices += [first.copy() for _ in range(body.n)]
    writer = ChoicesWriter(model.card.name, body, _NAMES, choices)
    return Generation(model, prompts, config, sampling, decoder, writer)


class CompletionChoice:
    """Offsets count from the start of the prompt, also without `echo`."""

    def __init__(
        self, tokenizer: Tokenizer, decoder: IncrementalDecoder, body: CompletionRequest, prompt: Prompt, framed: bool
    ) -> None:
        self._tokenizer, self._top, self._echo = tokenizer, body.logprobs, body.echo
        self._decoder = decoder  # keeps pace with the engine's
        self._prompt_texts: list[str] = []  # by token, with the control tokens that the engine's echo leaves out
        self._engine_echo_length = 0
        if body.echo or body.logprobs is not None:
            verbatim = IncrementalDecoder(tokenizer, skip_special_tokens=False)
            added = int(framed and prompt.tokens[0] == tokenizer.get_bos_token_id())
            self._prompt_texts = [""] * added + [verbatim.push(token) for token in prompt.tokens[added:]]
        if body.echo:
            self._engine_echo_length = sum(len(self._decoder.push(token)) for token in prompt.tokens)
        self._offset = 0 if body.echo else sum(map(len, self._prompt_texts))

    def copy(self) -> "CompletionChoice":
        """For another sample, which shares the prompt's texts."""
        other = copy(self)
        other._decoder = self._decoder.copy()
        return other

    def whole(self, output: GenerationOutput) -> dict[str, Any]:
        echoed, self._echo = self._prompt_texts if self._echo else [], False
        return {
            "text": "".join(echoed) + output.text[self._engine_echo_length :] if echoed else output.text,
            "logprobs": None if self._top is None else self._logprobs(output, echoed),
            "finish_reason": output.finish_reason.name.lower() if output.finish_reason else None,
        }

    def pieces(self, output: GenerationOutput) -> list[dict[str, Any]]:
        piece = self.whole(output)
        return [piece] if any(piece.values()) else []

    def _logprobs(self, output: GenerationOutput, echoed: list[str]) -> dict[str, Any]:
        ids = output.generated_ids
        texts = [*echoed, *map(self._decoder.push, ids[len(echoed) :])]
        *offsets, self._offset = accumulate(map(len, texts), initial=self._offset)
        chosen: list[float | None] = [*map(finite, output.generated_log_probs)]
        top: list[dict[str, float] | None] = [
            self._by_text([*islice(likeliest.items(), self._top), (token, log_prob)])
            for token, log_prob, likeliest in zip(ids, output.generated_log_probs, output.top_log_probs, strict=True)
        ]
        if echoed:  # nothing predicts the first token
            chosen[0] = top[0] = None
        return {
            "tokens": [*map(self._text, ids)],
            "token_logprobs": chosen,
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _by_text(self, log_probs: list[tuple[int, float]]) -> dict[str, float]:
        """Of two tokens with one spelling, the likelier counts."""
        by_text: dict[str, float] = {}
        for token, log_prob in log_probs:
            by_text.setdefault(self._text(token), finite(log_prob))
        return by_text

    def _text(self, token: int) -> str:
        return token_text(self._tokenizer.token_bytes(token))
