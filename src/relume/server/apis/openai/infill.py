"""llama.cpp's /infill, which editors such as llama.vim call for code completion."""

from typing import Any

from relume.prompts.infill import Snippet
from relume.server.apis.openai.line_limits import LIMIT_MARK, LimitedDecoder, LineLimits
from relume.server.apis.openai.options import begin, raw_grammar, read_sampling
from relume.server.apis.openai.schemas import InfillRequest
from relume.server.generation import Generation, Outputs, ResponseWriter, Usage
from relume.server.preparation import Preparation
from relume.server.raw_prompts import encode_raw
from relume.server.sampling import control_tokens_among
from relume.server.transport import server_sent_event
from relume.types.results import GenerationOutput
from relume.types.statuses import GenerationFinishReason


def infill_generation(body: InfillRequest, preparation: Preparation) -> Generation:
    model = begin(body, preparation)
    core, tokenizer = model.core, model.core.tokenizer
    preparation.exchange.ignored += ["samplers"] * bool(body.samplers)
    prefix, snippets = body.input_prefix + body.prompt, [Snippet(each.filename, each.text) for each in body.input_extra]
    [prompt] = encode_raw(core, [prefix], preparation, body.input_suffix, snippets, "input_prefix")

    # With n_predict 0, editors have the snippets read ahead of time. The one token that this takes is not sent.
    sampling = read_sampling(body, body.n_predict or 1, None)
    config = sampling.config(core, raw_grammar(body))
    lines = LineLimits(body.n_indent, max(0, body.t_max_predict_ms) / 1000)
    decoder = LimitedDecoder(tokenizer, control_tokens_among(config.stop_strings, tokenizer), lines)
    config.stop_strings.add(LIMIT_MARK)
    writer = _InfillWriter(model.card.name, body, lines, config.stop_token_ids | prompt.stop_token_ids)
    return Generation(model, [prompt], config, sampling, decoder, writer)


class _InfillWriter(ResponseWriter):
    def __init__(self, model: str, body: InfillRequest, lines: LineLimits, stop_ids: set[int]) -> None:
        self._model, self._lines, self._stop_ids = model, lines, stop_ids
        self._sends_text, self._fields = body.n_predict != 0, body.response_fields
        self._stop_type, self._last_token = "none", -1

    def whole(self, outputs: Outputs, usage: Usage) -> dict[str, Any]:
        return self._summary(self._read(outputs), usage)

    def events(self, outputs: Outputs, usage: Usage) -> bytes:
        text = self._read(outputs)
        return server_sent_event({"index": 0, "content": text, "stop": False} | _counts(usage)) if text else b""

    def last_events(self, usage: Usage) -> bytes:
        return server_sent_event(self._summary("", usage))

    def _read(self, outputs: Outputs) -> str:
        output = outputs.get(0, GenerationOutput())
        self._last_token = (output.generated_ids or [self._last_token])[-1]
        if output.finish_reason == GenerationFinishReason.STOP and not self._lines.reached:
            self._stop_type = "eos" if self._last_token in self._stop_ids else "word"
        elif output.finish_reason:
            self._stop_type = "limit"
        return output.text if self._sends_text else ""

    def _summary(self, text: str, usage: Usage) -> dict[str, Any]:
        timings: dict[str, float] = {"cache_n": usage.cached_tokens}
        timings |= _timings("prompt", usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds)
        timings |= _timings("predicted", usage.generated_tokens, usage.answer_seconds)
        summary = _counts(usage) | {
            "index": 0,
            "content": text,
            "stop": True,
            "stop_type": self._stop_type,
            "model": self._model,
            "truncated": False,
            "tokens_cached": usage.prompt_tokens + usage.generated_tokens - 1,  # now, as editors show it
            "timings": timings,
        }
        by_path = summary | {f"timings/{name}": value for name, value in timings.items()}
        return {path: by_path[path] for path in self._fields if path in by_path} if self._fields else summary


def _counts(usage: Usage) -> dict[str, Any]:
    return {"tokens_predicted": usage.generated_tokens, "tokens_evaluated": usage.prompt_tokens}


def _timings(stage: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / max(1, tokens),
        f"{stage}_per_second": tokens / seconds if seconds else 0.0,
    }
