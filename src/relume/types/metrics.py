"""Timings and counts: of a model's load, of a request and of a pipeline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Literal, NamedTuple, Self, TypeVar

from relume.types.errors import RelumeError

_Raw = TypeVar("_Raw", "RawPerfMetrics", "VLMRawPerfMetrics")


class MeanStdPair(NamedTuple):
    """The deviation is the population's. Both are -1 without data."""

    mean: float = -1.0
    std: float = -1.0


class SummaryStats(NamedTuple):
    mean: float = -1.0
    std: float = -1.0
    min: float = -1.0
    max: float = -1.0

    def as_tuple(self) -> tuple[float, ...]:
        return tuple(self)


def _in_ms(microseconds: Sequence[float]) -> MeanStdPair:
    if not microseconds:
        return MeanStdPair()
    mean = math.fsum(microseconds) / len(microseconds)
    variance = math.fsum((value - mean) ** 2 for value in microseconds) / len(microseconds)
    return MeanStdPair(mean / 1000, math.sqrt(variance) / 1000)


def _pooled(first: _Raw, second: _Raw) -> _Raw:
    return type(first)(*(getattr(first, each.name) + getattr(second, each.name) for each in fields(first)))


@dataclass
class LoadReport:
    """Whether the model cache served a load, and what each stage took, in ms."""

    cache: Literal["hit", "miss", "off"] = "off"
    stages: dict[str, float] = field(default_factory=dict)
    total: float = 0.0

    def add(self, part: "LoadReport") -> None:
        """Count in the load of another part of the model."""
        self.cache = max(self.cache, part.cache, key=("hit", "off", "miss").index)
        self.stages = {name: time + part.stages[name] for name, time in self.stages.items()}
        self.total += part.total


@dataclass
class RawPerfMetrics:
    """Samples in microseconds, but for the last two."""

    generate_durations: list[float] = field(default_factory=list)
    tokenization_durations: list[float] = field(default_factory=list)
    detokenization_durations: list[float] = field(default_factory=list)
    chat_template_durations: list[float] = field(default_factory=list)
    inference_durations: list[float] = field(default_factory=list)  # the model's whole time, one sample a call
    token_infer_durations: list[float] = field(default_factory=list)  # the model's time in each step that made tokens
    sampling_durations: list[float] = field(default_factory=list)
    grammar_compile_times: list[float] = field(default_factory=list)
    m_times_to_first_token: list[float] = field(default_factory=list)
    m_durations: list[float] = field(default_factory=list)  # each step after the first, divided by its tokens
    m_new_token_times: list[float] = field(default_factory=list)  # the clock in ms, after each step that made tokens
    m_batch_sizes: list[int] = field(default_factory=list)  # the tokens that each of those steps made


@dataclass
class PerfMetrics:
    """Durations are in ms. `+` pools the samples of two calls to one pipeline."""

    raw_metrics: RawPerfMetrics = field(default_factory=RawPerfMetrics)
    load_report: LoadReport = field(default_factory=LoadReport)
    num_input_tokens: int = 0
    num_cached_tokens: int = 0
    num_generated_tokens: int = 0

    def get_load_time(self) -> float:
        return self.load_report.total

    def get_num_input_tokens(self) -> int:
        return self.num_input_tokens

    def get_num_cached_tokens(self) -> int:
        """The input tokens that the prefix cache spared."""
        return self.num_cached_tokens

    def get_num_generated_tokens(self) -> int:
        return self.num_generated_tokens

    def get_ttft(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.m_times_to_first_token)

    def get_tpot(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.m_durations)

    def get_ipot(self) -> MeanStdPair:
        steps = zip(self.raw_metrics.token_infer_durations, self.raw_metrics.m_batch_sizes, strict=False)
        return _in_ms([duration / tokens for duration, tokens in steps])

    def get_throughput(self) -> MeanStdPair:
        """Tokens a second."""
        mean, std = self.get_tpot()
        return MeanStdPair(1000 / mean, 1000 * std / mean**2) if mean > 0 else MeanStdPair()

    def get_generate_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.generate_durations)

    def get_inference_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.inference_durations)

    def get_sampling_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.sampling_durations)

    def get_tokenization_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.tokenization_durations)

    def get_detokenization_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.detokenization_durations)

    def get_chat_template_duration(self) -> MeanStdPair:
        return _in_ms(self.raw_metrics.chat_template_durations)

    def get_grammar_compile_time(self) -> SummaryStats:
        times = self.raw_metrics.grammar_compile_times
        return SummaryStats(*_in_ms(times), min(times) / 1000, max(times) / 1000) if times else SummaryStats()

    def __add__(self, other: Self) -> Self:
        if self.get_load_time() != other.get_load_time():
            raise RelumeError("metrics with different load times come from different pipelines and cannot be added")
        return replace(
            self,
            raw_metrics=_pooled(self.raw_metrics, other.raw_metrics),
            num_input_tokens=self.num_input_tokens + other.num_input_tokens,
            num_cached_tokens=self.num_cached_tokens + other.num_cached_tokens,
            num_generated_tokens=self.num_generated_tokens + other.num_generated_tokens,
        )


@dataclass
class VLMRawPerfMetrics:
    """Durations in microseconds."""

    prepare_embeddings_durations: list[float] = field(default_factory=list)
    vision_encoding_durations: list[float] = field(default_factory=list)
    text_embedding_durations: list[float] = field(default_factory=list)
    audio_encoding_durations: list[float] = field(default_factory=list)
    per_image_slice_counts: list[int] = field(default_factory=list)


@dataclass
class VLMPerfMetrics(PerfMetrics):
    vlm_raw_metrics: VLMRawPerfMetrics = field(default_factory=VLMRawPerfMetrics)

    def get_prepare_embeddings_duration(self) -> MeanStdPair:
        return _in_ms(self.vlm_raw_metrics.prepare_embeddings_durations)

    def get_vision_encoding_duration(self) -> MeanStdPair:
        return _in_ms(self.vlm_raw_metrics.vision_encoding_durations)

    def get_text_embedding_duration(self) -> MeanStdPair:
        return _in_ms(self.vlm_raw_metrics.text_embedding_durations)

    def get_audio_encoding_duration(self) -> MeanStdPair:
        return _in_ms(self.vlm_raw_metrics.audio_encoding_durations)

    def get_total_image_slice_count(self) -> int:
        return sum(self.vlm_raw_metrics.per_image_slice_counts)

    def __add__(self, other: Self) -> Self:
        return replace(super().__add__(other), vlm_raw_metrics=_pooled(self.vlm_raw_metrics, other.vlm_raw_metrics))


class SDPerfMetrics(PerfMetrics):
    """Of one model in one call that speculates, where a step may make several tokens."""

    def get_ttst(self) -> MeanStdPair:
        """The time of the second step that made tokens."""
        return _in_ms(self._step_durations()[:1])

    def get_latency(self) -> MeanStdPair:
        """The time of a later step."""
        return _in_ms(self._step_durations()[1:])

    def _step_durations(self) -> list[float]:
        return [1000 * (after - before) for before, after in pairwise(self.raw_metrics.m_new_token_times)]


@dataclass
class SDPerModelsPerfMetrics:
    """How speculation went, with a draft model or prompt lookup."""

    main_model_metrics: SDPerfMetrics = field(default_factory=SDPerfMetrics)
    draft_model_metrics: SDPerfMetrics = field(default_factory=SDPerfMetrics)  # its generated tokens are the drafts
    num_accepted_tokens: int = 0

    def get_num_generated_tokens(self) -> int:
        return self.main_model_metrics.num_generated_tokens

    def get_num_accepted_tokens(self) -> int:
        return self.num_accepted_tokens

    def get_num_draft_tokens(self) -> int:
        return self.draft_model_metrics.num_generated_tokens

    def get_num_rejected_tokens(self) -> int:
        return self.get_num_draft_tokens() - self.num_accepted_tokens


@dataclass
class PipelineMetrics:
    requests: int = 0  # in the last step
    scheduled_requests: int = 0
    cache_usage: float = 0.0  # percent of the KV cache
    max_cache_usage: float = 0.0
    avg_cache_usage: float = 0.0  # over the last 1000 steps at most
    cache_size_in_bytes: int = 0
    graph_captures: int = 0
    graph_hits: int = 0
    graph_evictions: int = 0
    load_report: LoadReport = field(default_factory=LoadReport)

    @property
    def kv_cache_size_in_bytes(self) -> int:
        return self.cache_size_in_bytes
