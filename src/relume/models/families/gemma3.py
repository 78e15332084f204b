"""Gemma 3: Gemma 2 with a norm on each head, and another rope in the sliding layers."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.norm import Norm
from relume.models.blocks.rope import Rope
from relume.models.decoder import DecoderConfig
from relume.models.families import gemma2
from relume.models.metadata import MAX_CONTEXT, MAX_LAYERS, Metadata
from relume.models.rope_config import plain_rope, rope_from_hf
from relume.models.weights import Weights

DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS)
    settings.refuse("attn_logit_softcapping")
    attention = gemma2.hf_attention(settings, settings.count("sliding_window_pattern", MAX_LAYERS, 6))
    local = settings.section("rope_parameters").section("sliding_attention")
    local = local.with_defaults({"rope_theta": settings.number("rope_local_base_freq", 10000)})
    rope = rope_from_hf(local, attention[0].head_size, settings.count("max_position_embeddings", MAX_CONTEXT))
    return gemma2.take_hf(settings, weights, "gemma3", _as_gemma3(attention, hf_config.read_norm(settings), rope))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    if "rope.global.freq_base" in keys:  # Ollama's spelling, in files that also state a cap which Gemma 3 has not got
        bases = {"rope.freq_base": "rope.global.freq_base", "rope.freq_base_swa": "rope.local.freq_base"}
        keys = keys.with_defaults({key: keys.get(alias) for key, alias in bases.items()})
        keys = keys.with_values(final_logit_softcapping=0)
    attention = gemma2.gguf_attention(keys, weights, period=6, layers_of_27b=62)
    rope = plain_rope(keys, "rope.freq_base_swa", attention[0].head_size)
    return gemma2.take_gguf(keys, weights, "gemma3", _as_gemma3(attention, gguf_config.read_norm(keys), rope))


def _as_gemma3(attention: list[SelfAttention], norm: Norm, sliding_rope: Rope) -> list[SelfAttention]:
    return [replace(each, head_norm=norm, rope=sliding_rope if each.window else each.rope) for each in attention]


MODEL_TYPES = {"gemma3_text": from_hf}
ARCHITECTURES = {"gemma3": from_gguf}
