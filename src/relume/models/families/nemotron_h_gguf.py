"""Nemotron-H from GGUF, as llama.cpp's converter and Ollama's write it."""

from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.experts import Experts
from relume.models.conventions import GGUF
from relume.models.decoder import DecoderConfig
from relume.models.families import hybrid_config, nemotron_layers
from relume.models.metadata import MAX_EXPERTS, MAX_LAYERS, MAX_WIDTH, Metadata
from relume.models.weights import Weights

# llama.cpp reorders the rows of Q and K, and Ollama does not. With no rope, their products are the same.
_GGUF = GGUF.with_names({"ffn_norm": "attn_norm"})
_EPSILON = "attention.layer_norm_rms_epsilon"


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    keys = keys.with_defaults({_EPSILON: keys.get("attention.layer_norm_epsilon")})
    keys = keys.with_values(**{"rope.dimension_count": None})  # unused, and not always within a head
    attention, mamba = hybrid_config.attention_from_gguf(keys, weights), hybrid_config.mamba_from_gguf(keys, weights)
    blocks: list[nemotron_layers.Block] = []
    for place in range(_keep_decoder_alone(keys, weights)):
        # By the tensors: under a newer transformers, llama.cpp's converter gives a dense model a mixture's keys.
        layer = GGUF.layer.format(place)
        if layer + "ffn_gate_inp.weight" in weights:
            blocks.append(_experts(keys, weights, place))
        elif layer + "ffn_up.weight" in weights:
            blocks.append(nemotron_layers.dense(weights.height(layer + "ffn_up.weight", MAX_WIDTH)))
        else:
            blocks.append(replace(each, rope=None) if (each := attention[place]) else mamba)
    pairs = nemotron_layers.paired(blocks)
    config = gguf_config.read_decoder(keys, weights, "nemotron_h", pairs.mixers, pairs.feed_forwards)
    return pairs.take(config, weights, _GGUF)


def _keep_decoder_alone(keys: Metadata, weights: Weights) -> int:
    """Drop the blocks that draft further tokens (MTP) and the towers in Ollama's files. Returns the layers left."""
    blocks = keys.count("block_count", MAX_LAYERS)
    layers = blocks - keys.count("nextn_predict_layers", blocks - 1, 0, least=0)
    last_blocks = [GGUF.layer.format(index) for index in range(layers, blocks)]
    drafting = [block for block in last_blocks if block + "nextn.eh_proj.weight" in weights]
    weights.discard_under("mtp.", "v.", "a.", "mm.", *drafting)
    return layers


def _experts(keys: Metadata, weights: Weights, place: int) -> Experts:
    keys.refuse("expert_group_count", unless=1)
    layer = GGUF.layer.format(place)
    weights.rename(layer + "ffn_latent_in.", layer + "ffn_latent_down.")  # Ollama's names, and it gives no width
    weights.rename(layer + "ffn_latent_out.", layer + "ffn_latent_up.")
    into_latent = layer + "ffn_latent_down.weight"
    latent_width = weights.height(into_latent, MAX_WIDTH) if into_latent in weights else 0
    count = keys.count("expert_count", MAX_EXPERTS)
    return nemotron_layers.experts(
        count,
        used=keys.count("expert_used_count", count),
        inner_width=keys.count("expert_feed_forward_length", MAX_WIDTH),
        shared_width=keys.count("expert_shared_feed_forward_length", MAX_WIDTH),
        latent_width=keys.count("moe_latent_size", MAX_WIDTH, latent_width, least=0),
        renormalise=keys.flag("expert_weights_norm", False),
        scale=keys.number("expert_weights_scale", 0, zero=True) or 1.0,
    )


ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_moe", "nemotron_h_omni"), from_gguf)
