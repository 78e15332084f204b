"""The names of openvino_genai that Relume lacks, and the error that says so."""

from opcode import opmap
from types import FrameType

_NAMES = {
    "cache eviction": "AdaptiveRKVConfig AggregationMode CacheEvictionConfig KVCrushAnchorPointMode KVCrushConfig",
    "sparse attention": "SparseAttentionConfig SparseAttentionMode",
    "video input": "VideoMetadata",
    "embeddings of pictures and video; for texts, use TextEmbeddingPipeline": "EmbedResult EmbeddingPipeline",
    "this base class; use VLMPipeline": "VLMPipelineBase",
    "this base class; use SDPerModelsPerfMetrics": "ExtendedPerfMetrics",
    "speech recognition": """
        ASRDecodedResultChunk ASRDecodedResults ASRGenerationConfig ASRPerfMetrics ASRPipeline ASRRawPerfMetrics
        WhisperDecodedResultChunk WhisperDecodedResults WhisperGenerationConfig WhisperPerfMetrics WhisperPipeline
        WhisperRawPerfMetrics WhisperWordTiming""",
    "speech output": """
        OmniDecodedResults OmniPipeline OmniSpeechStreamerBase OmniTalkerSpeechConfig SpeechGenerationConfig
        SpeechGenerationPerfMetrics Talker TalkerBase TalkerPerfMetrics TalkerResults Text2SpeechDecodedResults
        Text2SpeechPipeline""",
    "image generation": """
        AutoencoderKL CLIPTextModel CLIPTextModelWithProjection CppStdGenerator Flux2Transformer2DModel
        FluxTransformer2DModel Generator Image2ImagePipeline ImageGenerationConfig ImageGenerationPerfMetrics
        InpaintingPipeline Qwen2_5_VLForConditionalGeneration Qwen3TextEncoder QwenImageTransformer2DModel
        RawImageGenerationPerfMetrics SD3Transformer2DModel Scheduler T5EncoderModel TaylorSeerCacheConfig
        Text2ImagePipeline TorchGenerator UNet2DConditionModel ZImageTransformer2DModel""",
    "video generation": """
        AutoencoderKLLTXVideo LTXVideoTransformer3DModel Text2VideoPipeline VideoGenerationConfig
        VideoGenerationPerfMetrics VideoGenerationResult""",
}
FEATURE_OF = {name: feature for feature, names in _NAMES.items() for name in names.split()}


def missing_name(module: str, name: str, asker: FrameType) -> Exception:
    """`hasattr` needs an AttributeError, but `from ... import` would put its own words in place of that one's."""
    if name not in FEATURE_OF:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    importing = asker.f_code.co_code[asker.f_lasti] == opmap["IMPORT_FROM"]
    kind = ImportError if importing else AttributeError
    return kind(f"{name} is not supported: Relume does not implement {FEATURE_OF[name]}")
