"""GPT-2: learned positions, layer norms, biases everywhere and no gate."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.norm import Norm
from relume.models.conventions import GGUF, HF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.layer import Layer
from relume.models.metadata import (
    MAX_CONTEXT,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCABULARY,
    MAX_WIDTH,
    Metadata,
)
from relume.models.stack import Stack
from relume.models.weights import Weights

_BIASES = frozenset({"qkv", "attention_output", "up", "down"})
_HF_NAMES = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_HF = replace(HF.with_names(_HF_NAMES), layer="h.{}.", biases=_BIASES, transposed=True)


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings.refuse("scale_attn_by_inverse_layer_idx", unless=False)
    width, heads = settings.count("n_embd", MAX_WIDTH, 768), settings.count("n_head", MAX_HEADS, 12)
    head_size = width // heads
    if width % heads or head_size > MAX_HEAD_SIZE:
        raise settings.invalid("n_head", f"a count that divides {width} columns into heads of {MAX_HEAD_SIZE} or fewer")
    scale = head_size**-0.5 if settings.flag("scale_attn_weights", True) else 1.0
    activation = settings.choice("activation_function", hf_config.ACTIVATIONS, "gelu_new")
    layer = Layer(
        SelfAttention(heads, heads, head_size, scale),
        Dense(settings.count("n_inner", MAX_WIDTH, 4 * width), activation, gated=False),
        Norm(settings.number("layer_norm_epsilon", 1e-5), centred=True),
    )
    config = DecoderConfig(
        architecture="gpt2",
        vocab_size=settings.count("vocab_size", MAX_VOCABULARY, 50257),
        width=width,
        context_length=settings.count("n_positions", MAX_CONTEXT, 1024),
        stack=Stack((layer,) * settings.count("n_layer", MAX_LAYERS, 12)),
        output_norm=layer.norm,
        learned_positions=True,
    )
    weights.rename("transformer.", "")  # the original files have no prefix
    weights.discard(".attn.bias", ".attn.masked_bias")  # causal masks
    return take_decoder(config, weights, replace(_HF, may_tie=settings.flag("tie_word_embeddings", True)))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = [replace(each, rope=None) for each in gguf_config.read_attention(keys, weights)]
    widths = gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)
    dense = [Dense(inner, "gelu_tanh", gated=False) for inner in widths]
    norm = Norm(keys.number("attention.layer_norm_epsilon"), centred=True)
    config = gguf_config.read_decoder(keys, weights, "gpt2", attention, dense, norm)
    return take_decoder(replace(config, learned_positions=True), weights, replace(GGUF, biases=_BIASES))


MODEL_TYPES = {"gpt2": from_hf}
ARCHITECTURES = {"gpt2": from_gguf}
