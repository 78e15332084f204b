"""Granite: Llama with constant factors on embeddings, attention scores, branches and logits."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.conventions import INTERLEAVED_GGUF, hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.families import llama
from relume.models.metadata import Metadata
from relume.models.weights import Weights


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(llama.DEFAULTS)
    scale = settings.number("attention_multiplier", 1)
    attention = [replace(each, scale=scale) for each in hf_config.read_attention(settings)]
    config = hf_config.read_decoder(settings, "granite", attention, hf_config.read_dense(settings))
    config = replace(
        config,
        embedding_scale=settings.number("embedding_multiplier", 1),
        stack=config.stack.with_layers(branch_scale=settings.number("residual_multiplier", 1)),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )
    return take_decoder(config, weights, hf_convention(settings))


def from_gguf(keys: Metadata, weights: Weights) -> DecoderConfig:
    attention = gguf_config.read_attention(keys, weights)
    if not keys.flag("rope.scaling.finetuned", True):  # Granite's files use this key to turn the rope off
        attention = [replace(each, rope=None) for each in attention]
    config = gguf_config.read_decoder(keys, weights, "granite", attention, gguf_config.read_feed_forwards(keys))
    config = replace(
        config,
        embedding_scale=keys.number("embedding_scale", 0, zero=True) or 1.0,
        stack=config.stack.with_layers(branch_scale=keys.number("residual_scale", 0, zero=True) or 1.0),
        logit_scale=1 / keys.number("logit_scale", 1),
    )
    return take_decoder(config, weights, INTERLEAVED_GGUF)


MODEL_TYPES = {"granite": from_hf}
ARCHITECTURES = {"granite": from_gguf}
