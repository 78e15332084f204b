"""ModernBERT: norms before each branch, rope, a gated GELU, and local layers between global ones."""

from collections.abc import Sequence
from dataclasses import replace

from relume.backends.ops import Activation
from relume.models import hf_config
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.blocks.packed_attention import PackedAttention
from relume.models.blocks.projection import Projection
from relume.models.conventions import GGUF, Convention, Taker
from relume.models.encoder import EncoderConfig, PoolingMode
from relume.models.encoders.common import plain_attention, require_pairs, with_classifier
from relume.models.layer import Layer
from relume.models.metadata import MAX_CONTEXT, MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH, Metadata
from relume.models.rope_config import plain_rope, rope_from_hf
from relume.models.stack import Stack
from relume.models.weights import Weights

_DEFAULTS = {"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12}
_NAMES = {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_gate_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
    "cls": "head.dense",
    "cls.norm.weight": "head.norm.weight",
    "cls.norm.bias": "head.norm.bias",
    "cls.output.weight": "classifier.weight",
    "cls.output.bias": "classifier.bias",
}
_HF = Convention("layers.{}.", _NAMES, optional_biases=True)
_POOLINGS: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean"}


def from_hf(settings: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    settings = settings.with_defaults(_DEFAULTS)
    weights.rename("model.", "")
    weights.discard_under("decoder.", *() if classifies else ["head."])
    width, context = (
        settings.count("hidden_size", MAX_WIDTH),
        settings.count("max_position_embeddings", MAX_CONTEXT, 8192),
    )
    attention = plain_attention(settings, width, "num_attention_heads")
    require_pairs(settings, attention, "num_attention_heads")

    def with_rope(layer_type: str, base: float) -> PackedAttention:
        parameters = hf_config.rope_parameters(settings.with_values(rope_theta=base), layer_type)
        return replace(attention, rope=rope_from_hf(parameters, attention.head_size, context))

    wide = with_rope("full_attention", settings.number("global_rope_theta", 160000))
    near = with_rope("sliding_attention", settings.number("local_rope_theta", 10000))
    near = replace(near, window=settings.count("local_attention", MAX_CONTEXT, 128) // 2 + 1)
    local = _local_layers(hf_config.count_layers(settings), settings.count("global_attn_every_n_layers", MAX_LAYERS, 3))
    if "layer_types" in settings:
        local = settings.flags("layer_types", len(local), off="full_attention", on="sliding_attention")
    activation = settings.choice("hidden_activation", hf_config.ACTIVATIONS, "gelu")
    dense = Dense(settings.count("intermediate_size", MAX_WIDTH), activation)
    norm = Norm(settings.number("norm_eps", 1e-5), centred=True, biased=settings.flag("norm_bias", False))
    config = _take(take := Taker(weights, _HF, width), context, [near if each else wide for each in local], dense, norm)
    if not classifies:
        return config
    activation = settings.choice("classifier_activation", hf_config.ACTIVATIONS, "gelu")
    return _classifier(config, take, settings.choice("classifier_pooling", _POOLINGS, "cls"), activation)


def from_gguf(keys: Metadata, weights: Weights, classifies: bool) -> EncoderConfig:
    keys.refuse("attention.causal", unless=False)
    keys.refuse("hidden_activation", unless="gelu")
    width = keys.count("embedding_length", MAX_WIDTH)
    attention = plain_attention(keys, width, "attention.head_count")
    require_pairs(keys, attention, "attention.head_count")
    wide = replace(attention, rope=plain_rope(keys, "rope.freq_base", attention.head_size))
    window = keys.count("attention.sliding_window", MAX_CONTEXT) // 2 + 1
    near = replace(attention, rope=plain_rope(keys, "rope.freq_base_swa", attention.head_size), window=window)
    period = keys.count("attention.sliding_window_pattern", MAX_LAYERS, 3)
    mixers = [near if each else wide for each in _local_layers(keys.count("block_count", MAX_LAYERS), period)]
    dense = Dense(keys.count("feed_forward_length", MAX_WIDTH), "gelu")
    norm = Norm(keys.number("attention.layer_norm_epsilon"), centred=True, biased=False)
    config = _take(take := Taker(weights, GGUF, width), keys.count("context_length", MAX_CONTEXT), mixers, dense, norm)
    # The file does not say how its classifier pools, and llama.cpp takes the mean.
    return _classifier(config, take, "mean", "gelu") if classifies else config


def _local_layers(layers: int, period: int) -> list[bool]:
    return [index % period != 0 for index in range(layers)]


def _take(take: Taker, context: int, mixers: Sequence[PackedAttention], dense: Dense, norm: Norm) -> EncoderConfig:
    config = EncoderConfig(
        architecture="modernbert",
        vocab_size=take.weights.height(take.spell("token_embd.weight"), MAX_VOCABULARY),
        width=take.width,
        context_length=context,
        stack=Stack(tuple(Layer(mixer, dense, norm, norms_mixer=index > 0) for index, mixer in enumerate(mixers))),
        input_norm=norm,
        output_norm=norm,
    )
    config.take(take)
    return config


def _classifier(config: EncoderConfig, take: Taker, pooling: PoolingMode, activation: Activation) -> EncoderConfig:
    hidden = Projection(config.width, config.width, activation, config.output_norm)
    return with_classifier(config, take, pooling, [hidden])
