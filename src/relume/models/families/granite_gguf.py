"""Granite from GGUF. llama.cpp names a Granite 4 with no Mamba-2 layer as it names the older ones."""

from collections.abc import Sequence
from dataclasses import replace

from relume.models import gguf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.block import Mixer
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.conventions import INTERLEAVED_GGUF, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families.hybrid_config import attention_from_gguf, mamba_from_gguf
from relume.models.metadata import MAX_WIDTH, Metadata
from relume.models.weights import Weights


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = [_with_rope_or_not(keys, each) for each in gguf_config.read_attention(keys, weights)]
    return _take(keys, weights, "granite", attention)


def hybrid_from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    mamba = mamba_from_gguf(keys, weights)
    mixers: list[Mixer] = [
        _with_rope_or_not(keys, each) if each else mamba for each in attention_from_gguf(keys, weights)
    ]
    return _take(keys, weights, "granitemoehybrid", mixers)


def _with_rope_or_not(keys: Metadata, attention: SelfAttention) -> SelfAttention:
    """Granite's files use a key of rope scaling to turn the rope off."""
    return attention if keys.flag("rope.scaling.finetuned", True) else replace(attention, rope=None)


def _take(keys: Metadata, weights: Weights, name: str, mixers: Sequence[Mixer]) -> DecoderConfig:
    feed_forwards = gguf_config.read_feed_forwards(keys)
    if shared := keys.count("expert_shared_feed_forward_length", MAX_WIDTH, 0, least=0):
        feed_forwards = [
            replace(each, shared=Dense(shared), shared_has_gate=False) if isinstance(each, Experts) else Dense(shared)
            for each in feed_forwards
        ]
    config = gguf_config.read_decoder(keys, weights, name, mixers, feed_forwards)
    config = replace(
        config,
        embedding_scale=keys.number("embedding_scale", 0, zero=True) or 1.0,
        stack=config.stack.with_layers(branch_scale=keys.number("residual_scale", 0, zero=True) or 1.0),
        logit_scale=1 / keys.number("logit_scale", 1),
    )
    return take_decoder(config, weights, INTERLEAVED_GGUF)


ARCHITECTURES = {"granite": from_gguf, "granitehybrid": hybrid_from_gguf, "granitemoe": from_gguf}
