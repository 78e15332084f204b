"""Qwen3.5 from GGUF, as llama.cpp's converter and Ollama's write it."""

from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.block import Mixer
from relume.models.blocks.delta_net import DeltaNet
from relume.models.blocks.feed_forward import Dense
from relume.models.conventions import GGUF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.stack import all_but_every
from relume.models.weights import Weights

CONVENTION = GGUF.with_names({"ffn_norm": "post_attention_norm"})
_KV_HEADS, _RECURRENT = "attention.head_count_kv", "attention.recurrent_layers"
_BY_LAYER = ("attention.head_count", _KV_HEADS, _RECURRENT, "feed_forward_length", "expert_feed_forward_length")


def dense_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys = decoder_alone(keys, weights)
    dense = [Dense(inner) for inner in gguf_config.per_layer(keys, "feed_forward_length", MAX_WIDTH)]
    config = gguf_config.read_decoder(keys, weights, "qwen3_5", read_mixers(keys, weights), dense)
    return take_decoder(config, weights, CONVENTION)


def moe_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys = decoder_alone(keys, weights)
    shared = Dense(keys.count("expert_shared_feed_forward_length", MAX_WIDTH))
    experts = [replace(each, shared=shared) for each in gguf_config.read_experts(keys)]
    config = gguf_config.read_decoder(keys, weights, "qwen3_5_moe", read_mixers(keys, weights), experts)
    return take_decoder(config, weights, CONVENTION)


def decoder_alone(keys: Metadata, weights: Weights) -> Metadata:
    """Leave out the last blocks, which only draft further tokens (MTP), and the tower that Ollama's files hold."""
    blocks = keys.count("block_count", MAX_LAYERS)
    layers = blocks - keys.count("nextn_predict_layers", blocks - 1, 0, least=0)
    last_blocks = [GGUF.layer.format(index) for index in range(layers, blocks)]
    drafting = [block for block in last_blocks if block + "nextn.eh_proj.weight" in weights]
    weights.discard_under("mtp.", "v.", *drafting)
    lists = {key: values[:layers] for key in _BY_LAYER if isinstance(values := keys.get(key), list)}
    return keys.with_values(block_count=layers, **lists)


def read_mixers(keys: Metadata, weights: Weights) -> list[Mixer]:
    norm, layers = gguf_config.read_norm(keys), keys.count("block_count", MAX_LAYERS)
    if _RECURRENT in keys:
        recurrent = keys.flags(_RECURRENT, layers)
    else:
        recurrent = all_but_every(keys.count("full_attention_interval", MAX_LAYERS, 4), layers)
    if isinstance(keys.get(_KV_HEADS), list) and 0 in (kv_heads := keys.counts(_KV_HEADS, MAX_HEADS)):
        recurrent = [count == 0 for count in kv_heads]  # as Ollama marks them
        keys = keys.with_values(**{_KV_HEADS: [count or 1 for count in kv_heads]})
    keys = keys.with_defaults({"rope.dimension_sections": keys.get("mrope_sections", [11, 11, 10])})
    attention, delta_net = gguf_config.read_attention(keys, weights, interleaved_axes=True), _delta_net(keys)
    return [
        delta_net if is_recurrent else replace(each, head_norm=norm, gated=True)
        for each, is_recurrent in zip(attention, recurrent, strict=True)
    ]


def _delta_net(keys: Metadata) -> DeltaNet:
    """The keys are Mamba's, and their names do not say what they hold here."""
    key_heads, value_heads = keys.count("ssm.group_count", MAX_HEADS), keys.count("ssm.time_step_rank", MAX_HEADS)
    if value_heads % key_heads:
        raise keys.invalid("ssm.group_count", f"a divisor of the {value_heads} value heads")
    value_size, rest = divmod(keys.count("ssm.inner_size", value_heads * MAX_HEAD_SIZE), value_heads)
    if rest:
        raise keys.invalid("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    key_size, taps = keys.count("ssm.state_size", MAX_HEAD_SIZE), keys.count("ssm.conv_kernel", MAX_TAPS, least=2)
    epsilon, tiled = gguf_config.read_norm(keys).epsilon, keys.flag("ssm.v_head_reordered", True)
    return DeltaNet(key_heads, value_heads, key_size, value_size, taps, epsilon, tiled)


ARCHITECTURES = {"qwen35": dense_from_gguf, "qwen35moe": moe_from_gguf}
