"""Turns the engine's records of requests into the metrics of the public API."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from time import perf_counter

from relume.engine.request import RequestStats, StepRecord
from relume.prompts.prompt import Prompt
from relume.types.metrics import (
    LoadReport,
    PerfMetrics,
    RawPerfMetrics,
    SDPerfMetrics,
    SDPerModelsPerfMetrics,
    VLMPerfMetrics,
    VLMRawPerfMetrics,
)


def _microseconds(seconds: Iterable[float | None]) -> list[float]:
    return [value * 1e6 for value in seconds if value is not None]


def _shared_steps(stats: Sequence[RequestStats]) -> list[StepRecord]:
    """Each step once, with the tokens of all the requests."""
    steps: dict[float, StepRecord] = {}
    for step in (step for each in stats for step in each.steps):
        known = steps.get(step.ended)
        steps[step.ended] = step._replace(tokens=step.tokens + known.tokens) if known else step
    return sorted(steps.values())


def perf_metrics(
    stats: Sequence[RequestStats], prompts: Sequence[Prompt], started: float, load_report: LoadReport
) -> PerfMetrics:
    """Of requests that were made together, in a call that began when `perf_counter` read `started`."""
    steps = _shared_steps(stats)
    # Steps that only read a prompt leave no record, but count for each request in them.
    inference = max(sum(step.inference for step in steps), *(each.inference for each in stats))
    raw = RawPerfMetrics(
        generate_durations=_microseconds([max(each.ended or perf_counter() for each in stats) - started]),
        tokenization_durations=_microseconds(prompt.tokenization for prompt in prompts),
        detokenization_durations=_microseconds(each.detokenization or None for each in stats),
        chat_template_durations=_microseconds(prompt.templating for prompt in prompts),
        inference_durations=_microseconds([inference]),
        token_infer_durations=_microseconds(step.inference for step in steps),
        sampling_durations=_microseconds(step.sampling for step in steps),
        grammar_compile_times=_microseconds(each.grammar_compile for each in stats),
        m_times_to_first_token=_microseconds(step.ended - started for step in steps[:1]),
        m_durations=_microseconds((step.ended - before.ended) / step.tokens for before, step in pairwise(steps)),
        m_new_token_times=[step.ended * 1e3 for step in steps],
        m_batch_sizes=[step.tokens for step in steps],
    )
    return PerfMetrics(
        raw,
        load_report,
        num_input_tokens=sum(each.prompt_tokens for each in stats),
        num_cached_tokens=sum(each.cached_tokens for each in stats),
        num_generated_tokens=sum(each.generated_tokens for each in stats),
    )


def vlm_metrics(
    main: PerfMetrics, stats: Sequence[RequestStats], prompts: Sequence[Prompt], started: float
) -> VLMPerfMetrics:
    """Preparing embeddings is decoding and hashing the pictures, before the requests, and then encoding them."""
    on_text = sum((prompt.templating or 0) + (prompt.tokenization or 0) for prompt in prompts)
    encoding = sum(each.vision for each in stats)
    raw = VLMRawPerfMetrics(
        prepare_embeddings_durations=_microseconds([stats[0].arrived - started - on_text + encoding]),
        vision_encoding_durations=_microseconds([encoding]),
        per_image_slice_counts=[count for prompt in prompts for count in prompt.tile_counts],
    )
    return VLMPerfMetrics(**vars(main), vlm_raw_metrics=raw)


def request_metrics(stats: RequestStats, prompt: Prompt, started: float, load_report: LoadReport) -> VLMPerfMetrics:
    return vlm_metrics(perf_metrics([stats], [prompt], started, load_report), [stats], [prompt], started)


def speculation_metrics(stats: Sequence[RequestStats], main: PerfMetrics, load: LoadReport) -> SDPerModelsPerfMetrics:
    drafting = _microseconds([max(each.drafting for each in stats)])
    raw = RawPerfMetrics(generate_durations=drafting, inference_durations=drafting[:])
    draft = SDPerfMetrics(raw, load, num_generated_tokens=sum(each.drafted_tokens for each in stats))
    return SDPerModelsPerfMetrics(SDPerfMetrics(**vars(main)), draft, sum(each.accepted_tokens for each in stats))
