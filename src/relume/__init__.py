"""Relume runs language models on your own hardware."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Each name is imported when it is first used, so that `import relume` costs nothing.
_MODULES = {
    "pipelines.continuous_batching": ["ContinuousBatchingPipeline"],
    "pipelines.handle": ["GenerationHandle"],
    "pipelines.llm": ["LLMPipeline"],
    "pipelines.retrieval": ["TextEmbeddingPipeline", "TextRerankPipeline"],
    "runtime.properties": ["draft_model"],
    "pipelines.streamers": ["StreamerBase", "TextStreamer"],
    "pipelines.vlm": ["VLMPipeline"],
    "text.tokenizer": ["Tokenizer"],
    "types.chat_history": ["ChatHistory"],
    "types.errors": ["ConfigError", "InputError", "ModelError", "RelumeError"],
    "types.generation_config": ["GenerationConfig"],
    "types.metrics": [
        *("LoadReport", "MeanStdPair", "PerfMetrics", "PipelineMetrics", "RawPerfMetrics"),
        *("SDPerfMetrics", "SDPerModelsPerfMetrics", "SummaryStats", "VLMPerfMetrics", "VLMRawPerfMetrics"),
    ],
    "types.results": [
        *("DecodedResults", "EncodedGenerationResult", "EncodedResults", "GenerationOutput", "GenerationResult"),
        "VLMDecodedResults",
    ],
    "types.scheduler_config": ["SchedulerConfig"],
    "types.statuses": ["GenerationFinishReason", "GenerationStatus", "StopCriteria", "StreamingStatus"],
    "types.structured_output": ["StructuredOutputConfig"],
    "types.tensor": ["Tensor", "TokenizedInputs"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

# Names of openvino_genai that come with a feature which Relume lacks.
_UNSUPPORTED = {
    "LoRA adapters": ["Adapter", "AdapterConfig"],
    "cache eviction": ["AggregationMode", "CacheEvictionConfig", "KVCrushAnchorPointMode", "KVCrushConfig"],
    "sparse attention": ["SparseAttentionConfig", "SparseAttentionMode"],
    "output parsers": ["IncrementalParser", "Llama3JsonToolParser", "Parser", "ReasoningParser", "TextParserStreamer"],
    "structural tags": ["StructuralTagItem", "StructuralTagsConfig"],
    "video": ["VideoMetadata"],
}

__all__ = [
    "ChatHistory",
    "ConfigError",
    "ContinuousBatchingPipeline",
    "DecodedResults",
    "EncodedGenerationResult",
    "EncodedResults",
    "GenerationConfig",
    "GenerationFinishReason",
    "GenerationHandle",
    "GenerationOutput",
    "GenerationResult",
    "GenerationStatus",
    "InputError",
    "LLMPipeline",
    "LoadReport",
    "MeanStdPair",
    "ModelError",
    "PerfMetrics",
    "PipelineMetrics",
    "RawPerfMetrics",
    "RelumeError",
    "SDPerModelsPerfMetrics",
    "SDPerfMetrics",
    "SchedulerConfig",
    "StopCriteria",
    "StreamerBase",
    "StreamingStatus",
    "StructuredOutputConfig",
    "SummaryStats",
    "Tensor",
    "TextEmbeddingPipeline",
    "TextRerankPipeline",
    "TextStreamer",
    "TokenizedInputs",
    "Tokenizer",
    "VLMDecodedResults",
    "VLMPerfMetrics",
    "VLMPipeline",
    "VLMRawPerfMetrics",
    "draft_model",
    "get_version",
]


def get_version() -> str:
    return __version__


if TYPE_CHECKING:
    from relume.pipelines.continuous_batching import ContinuousBatchingPipeline
    from relume.pipelines.handle import GenerationHandle
    from relume.pipelines.llm import LLMPipeline
    from relume.pipelines.retrieval import TextEmbeddingPipeline, TextRerankPipeline
    from relume.pipelines.streamers import StreamerBase, TextStreamer
    from relume.pipelines.vlm import VLMPipeline
    from relume.runtime.properties import draft_model
    from relume.text.tokenizer import Tokenizer
    from relume.types.chat_history import ChatHistory
    from relume.types.errors import ConfigError, InputError, ModelError, RelumeError
    from relume.types.generation_config import GenerationConfig
    from relume.types.metrics import (
        LoadReport,
        MeanStdPair,
        PerfMetrics,
        PipelineMetrics,
        RawPerfMetrics,
        SDPerfMetrics,
        SDPerModelsPerfMetrics,
        SummaryStats,
        VLMPerfMetrics,
        VLMRawPerfMetrics,
    )
    from relume.types.results import (
        DecodedResults,
        EncodedGenerationResult,
        EncodedResults,
        GenerationOutput,
        GenerationResult,
        VLMDecodedResults,
    )
    from relume.types.scheduler_config import SchedulerConfig
    from relume.types.statuses import GenerationFinishReason, GenerationStatus, StopCriteria, StreamingStatus
    from relume.types.structured_output import StructuredOutputConfig
    from relume.types.tensor import Tensor, TokenizedInputs
else:

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            globals()[name] = getattr(import_module(f"relume.{_MODULE_OF[name]}"), name)
            return globals()[name]
        if name == "py_openvino_genai":
            return import_module(f"relume.{name}")
        for feature, names in _UNSUPPORTED.items():
            if name in names:
                raise AttributeError(f"{name} is not supported: Relume does not implement {feature}")
        raise AttributeError(f"module 'relume' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
