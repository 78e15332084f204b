"""Gemma 2: norms around each branch, scaled embeddings, and sliding layers between global ones."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.conventions import GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_LAYERS, MAX_WIDTH, Metadata
from relume.models.stack import all_but_every
from relume.models.weights import Weights

# Also Gemma 3's.
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_OWN_DEFAULTS = {"vocab_size": 256000, "max_position_embeddings": 8192}
_SOFTCAPS = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}  # Gemma 2's, in both formats
HF_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | _OWN_DEFAULTS | _SOFTCAPS)
    return take_hf(settings, weights, "gemma2", hf_attention(settings, period=2))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys = keys.with_defaults({"attention.sliding_window": 4096, **_SOFTCAPS})
    return take_gguf(keys, weights, "gemma2", gguf_attention(keys, weights, period=2, layers_of_27b=46))


def hf_attention(settings: Metadata, period: int) -> list[SelfAttention]:
    scale = settings.number("query_pre_attn_scalar", 256) ** -0.5
    cap = settings.number("attn_logit_softcapping", 0, zero=True)
    attention = hf_config.read_attention(settings, layer_type="full_attention")
    attention = hf_config.with_windows(settings, attention, all_but_every(period, len(attention)))
    return [replace(each, scale=scale, softcap=cap) for each in attention]


def gguf_attention(keys: Metadata, weights: Weights, period: int, layers_of_27b: int) -> list[SelfAttention]:
    attention, pattern = gguf_config.read_attention(keys, weights), "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), list):
        sliding = keys.flags(pattern, len(attention))
    else:
        sliding = all_but_every(keys.count(pattern, MAX_LAYERS, period), len(attention))
    scale, cap = attention[0].scale, keys.number("attn_logit_softcapping", 0, zero=True)
    if len(attention) == layers_of_27b and "attention.scale" not in keys:  # that size alone has another scale
        scale = (keys.count("embedding_length", MAX_WIDTH) / attention[0].heads) ** -0.5
    layers = zip(attention, sliding, strict=True)
    return [replace(each, window=each.window * slides, scale=scale, softcap=cap) for each, slides in layers]


def take_hf(settings: Metadata, weights: Weights, architecture: str, attention: list[SelfAttention]) -> DecoderConfig:
    dense = hf_config.read_dense(settings, "hidden_activation")
    config = as_gemma(hf_config.read_decoder(settings, architecture, attention, dense), settings)
    # Norm weights are stored less one here; GGUF files have the one added.
    return take_decoder(config, weights, replace(hf_convention(settings).with_names(HF_NAMES), norm_offset=1.0))


def take_gguf(keys: Metadata, weights: Weights, architecture: str, attention: list[SelfAttention]) -> DecoderConfig:
    dense = gguf_config.read_feed_forwards(keys, "gelu_tanh")
    config = gguf_config.read_decoder(keys, weights, architecture, attention, dense)
    return take_decoder(as_gemma(config, keys), weights, GGUF)


def as_gemma(config: DecoderConfig, settings: Metadata) -> DecoderConfig:
    stack = config.stack.with_layers(branch_norm=config.output_norm)
    cap = settings.number("final_logit_softcapping", 0, zero=True)
    return replace(config, stack=stack, embedding_scale=config.width**0.5, logit_softcap=cap)


MODEL_TYPES = {"gemma2": from_hf}
ARCHITECTURES = {"gemma2": from_gguf}
