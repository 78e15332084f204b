"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any

from relume.types.metrics import PerfMetrics, SDPerModelsPerfMetrics, VLMPerfMetrics
from relume.types.statuses import GenerationFinishReason, GenerationStatus


@dataclass(slots=True)
class GenerationOutput:
    """One sequence's tokens: all of them, or those that are new since the last read."""

    generated_ids: list[int] = field(default_factory=list)
    generated_log_probs: list[float] = field(default_factory=list)
    score: float = 0.0  # the running total
    finish_reason: GenerationFinishReason = GenerationFinishReason.NONE
    # With `logprobs` above 0, for each token: the likeliest tokens at its position, best first.
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    text: str = ""  # new text, which lags behind the ids while a character or a stop string may be under way
    stop_string: str = ""  # the one that ended it, if any did


@dataclass
class DecodedResults:
    """All sequences of the first prompt, best first, then those of the next."""

    texts: list[str] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    finish_reasons: list[GenerationFinishReason] = field(default_factory=list)
    perf_metrics: PerfMetrics = field(default_factory=PerfMetrics, repr=False)
    extended_perf_metrics: SDPerModelsPerfMetrics | None = field(default=None, repr=False)
    parsed: list[dict[str, Any]] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        if len(self.texts) == 1:
            return self.texts[0]
        return "\n".join(f"{score:.6f}: {text}" for score, text in zip(self.scores, self.texts, strict=True))


@dataclass
class VLMDecodedResults(DecodedResults):
    perf_metrics: VLMPerfMetrics = field(default_factory=VLMPerfMetrics, repr=False)


@dataclass
class EncodedResults:
    tokens: list[list[int]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    finish_reasons: list[GenerationFinishReason] = field(default_factory=list)
    perf_metrics: PerfMetrics = field(default_factory=PerfMetrics, repr=False)
    extended_perf_metrics: SDPerModelsPerfMetrics | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class _RequestResult:
    m_request_id: int = 0
    m_scores: list[float] = field(default_factory=list)
    m_status: GenerationStatus = GenerationStatus.RUNNING
    finish_reasons: list[GenerationFinishReason] = field(default_factory=list)
    reason: str = ""  # why the status is IGNORED
    perf_metrics: PerfMetrics = field(default_factory=PerfMetrics, repr=False)
    extended_perf_metrics: SDPerModelsPerfMetrics | None = field(default=None, repr=False)


@dataclass(kw_only=True)
class GenerationResult(_RequestResult):
    m_generation_ids: list[str] = field(default_factory=list)  # texts, despite the name

    def get_generation_ids(self) -> list[str]:
        return self.m_generation_ids


@dataclass(kw_only=True)
class EncodedGenerationResult(_RequestResult):
    m_generation_ids: list[list[int]] = field(default_factory=list)
