"""Relume runs language models on your own hardware."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Each name is imported when it is first used, so that `import relume` costs nothing.
_MODULES = {
    "pipelines.continuous_batching": ["ContinuousBatchingPipeline"],
    "pipelines.handle": ["GenerationHandle"],
    "pipelines.llm": ["LLMPipeline"],
    "pipelines.retrieval": ["TextEmbeddingPipeline", "TextRerankPipeline"],
    "pipelines.parsers.incremental": [
        *("DeepSeekR1ReasoningIncrementalParser", "IncrementalParser"),
        *("Phi4ReasoningIncrementalParser", "ReasoningIncrementalParser"),
    ],
    "pipelines.parsers.streamer": ["TextParserStreamer"],
    "pipelines.parsers.whole": [
        *("DeepSeekR1ReasoningParser", "Llama3JsonToolParser", "Llama3PythonicToolParser"),
        *("Phi4ReasoningParser", "ReasoningParser", "VLLMParserWrapper"),
    ],
    "runtime.properties": ["draft_model"],
    "pipelines.streamers": ["StreamerBase", "TextStreamer"],
    "pipelines.vlm": ["VLMPipeline"],
    "sources.adapter": ["Adapter"],
    "types.adapters": ["AdapterConfig"],
    "text.tokenizer": ["Tokenizer"],
    "types.chat_history": ["ChatHistory"],
    "types.errors": ["ConfigError", "InputError", "ModelError", "RelumeError"],
    "types.generation_config": ["GenerationConfig"],
    "types.metrics": [
        *("LoadReport", "MeanStdPair", "PerfMetrics", "PipelineMetrics", "RawPerfMetrics"),
        *("SDPerfMetrics", "SDPerModelsPerfMetrics", "SummaryStats", "VLMPerfMetrics", "VLMRawPerfMetrics"),
    ],
    "types.parser": ["Parser"],
    "types.results": [
        *("DecodedResults", "EncodedGenerationResult", "EncodedResults", "GenerationOutput", "GenerationResult"),
        "VLMDecodedResults",
    ],
    "types.scheduler_config": ["SchedulerConfig"],
    "types.statuses": ["GenerationFinishReason", "GenerationStatus", "StopCriteria", "StreamingStatus"],
    "types.structural_tags": ["StructuralTagItem", "StructuralTagsConfig"],
    "types.structured_output": ["StructuredOutputConfig"],
    "types.tensor": ["Tensor", "TokenizedInputs"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

__all__ = [
    "Adapter",
    "AdapterConfig",
    "ChatHistory",
    "ConfigError",
    "ContinuousBatchingPipeline",
    "DecodedResults",
    "DeepSeekR1ReasoningIncrementalParser",
    "DeepSeekR1ReasoningParser",
    "EncodedGenerationResult",
    "EncodedResults",
    "GenerationConfig",
    "GenerationFinishReason",
    "GenerationHandle",
    "GenerationOutput",
    "GenerationResult",
    "GenerationStatus",
    "IncrementalParser",
    "InputError",
    "LLMPipeline",
    "Llama3JsonToolParser",
    "Llama3PythonicToolParser",
    "LoadReport",
    "MeanStdPair",
    "ModelError",
    "Parser",
    "PerfMetrics",
    "Phi4ReasoningIncrementalParser",
    "Phi4ReasoningParser",
    "PipelineMetrics",
    "RawPerfMetrics",
    "ReasoningIncrementalParser",
    "ReasoningParser",
    "RelumeError",
    "SDPerModelsPerfMetrics",
    "SDPerfMetrics",
    "SchedulerConfig",
    "StopCriteria",
    "StreamerBase",
    "StreamingStatus",
    "StructuralTagItem",
    "StructuralTagsConfig",
    "StructuredOutputConfig",
    "SummaryStats",
    "Tensor",
    "TextEmbeddingPipeline",
    "TextParserStreamer",
    "TextRerankPipeline",
    "TextStreamer",
    "TokenizedInputs",
    "Tokenizer",
    "VLLMParserWrapper",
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
    from relume.pipelines.parsers.incremental import (
        DeepSeekR1ReasoningIncrementalParser,
        IncrementalParser,
        Phi4ReasoningIncrementalParser,
        ReasoningIncrementalParser,
    )
    from relume.pipelines.parsers.streamer import TextParserStreamer
    from relume.pipelines.parsers.whole import (
        DeepSeekR1ReasoningParser,
        Llama3JsonToolParser,
        Llama3PythonicToolParser,
        Phi4ReasoningParser,
        ReasoningParser,
        VLLMParserWrapper,
    )
    from relume.pipelines.retrieval import TextEmbeddingPipeline, TextRerankPipeline
    from relume.pipelines.streamers import StreamerBase, TextStreamer
    from relume.pipelines.vlm import VLMPipeline
    from relume.runtime.properties import draft_model
    from relume.sources.adapter import Adapter
    from relume.text.tokenizer import Tokenizer
    from relume.types.adapters import AdapterConfig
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
    from relume.types.parser import Parser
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
    from relume.types.structural_tags import StructuralTagItem, StructuralTagsConfig
    from relume.types.structured_output import StructuredOutputConfig
    from relume.types.tensor import Tensor, TokenizedInputs
else:

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            globals()[name] = getattr(import_module(f"relume.{_MODULE_OF[name]}"), name)
            return globals()[name]
        if name == "py_openvino_genai":
            return import_module(f"relume.{name}")
        raise import_module("relume.missing_names").missing_name(__name__, name, sys._getframe(1))

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
