"""GPT-2: learned positions, layer norms, biases everywhere and no gate."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig, Layer
from relume.models.layout import GGUF, HF, take_decoder
from relume.models.settings import (
    MAX_CONTEXT,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCABULARY,
    MAX_WIDTH,
    Settings,
)
from relume.models.weights import Weights

_BIASES = frozenset({"qkv", "attention_output", "up", "down"})
_HF = replace(
    HF,
    embedding="wte",
    positions="wpe",
    output_norm="ln_f",
    layer="h.{}.",
    attention_norm="ln_1",
    fused_qkv="attn.c_attn",
    attention_output="attn.c_proj",
    feed_forward_norm="ln_2",
    gate_up=("", "mlp.c_fc"),
    down="mlp.c_proj",
    biases=_BIASES,
    transposed=True,
)


def from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings.refuse("scale_attn_by_inverse_layer_idx", unless=False)
    width, heads = settings.count("n_embd", MAX_WIDTH, 768), settings.count("n_head", MAX_HEADS, 12)
    head_size = width // heads
    if width % heads or head_size > MAX_HEAD_SIZE:
        raise settings.invalid("n_head", f"a count that divides {width} columns into heads of {MAX_HEAD_SIZE} or fewer")
    config = DecoderConfig(
        architecture="gpt2",
        vocab_size=settings.count("vocab_size", MAX_VOCABULARY, 50257),
        width=width,
        context_length=settings.count("n_positions", MAX_CONTEXT, 1024),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        attention_scale=head_size**-0.5 if settings.flag("scale_attn_weights", True) else 1.0,
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-5),
        layers=(Layer(settings.count("n_inner", MAX_WIDTH, 4 * width)),) * settings.count("n_layer", MAX_LAYERS, 12),
        ropes=(),
        activation=settings.choice("activation_function", hf_config.ACTIVATIONS, "gelu_new"),
    )
    weights.rename("transformer.", "")  # the original files have no prefix
    weights.discard(".attn.bias", ".attn.masked_bias")  # causal masks
    return take_decoder(_as_gpt2(config), weights, replace(_HF, may_tie=settings.flag("tie_word_embeddings", True)))


def from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    config = gguf_config.read_config(keys, weights, "gpt2", epsilon_key="attention.layer_norm_epsilon")
    config = replace(config, activation="gelu_tanh")
    return take_decoder(_as_gpt2(config), weights, replace(GGUF, biases=_BIASES))


def _as_gpt2(config: DecoderConfig) -> DecoderConfig:
    config = replace(config, norm="layer", gated=False, learned_positions=True, ropes=())
    return config.with_layers(rope=[None] * len(config.layers))
