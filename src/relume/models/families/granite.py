"""Granite: Llama with constant factors on embeddings, attention scores, branches and logits."""

from dataclasses import replace

from relume.models import gguf_config, hf_config
from relume.models.config import DecoderConfig
from relume.models.families import llama
from relume.models.layout import INTERLEAVED_GGUF, hf_layout, take_decoder
from relume.models.settings import Settings
from relume.models.weights import Weights


def from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(llama.DEFAULTS)
    config = replace(
        hf_config.read_config(settings, "granite"),
        embedding_scale=settings.number("embedding_multiplier", 1),
        attention_scale=settings.number("attention_multiplier", 1),
        residual_scale=settings.number("residual_multiplier", 1),
        logit_scale=1 / settings.number("logits_scaling", 1),
    )
    return take_decoder(config, weights, hf_layout(settings))


def from_gguf(keys: Settings, weights: Weights) -> DecoderConfig:
    config = replace(
        gguf_config.read_config(keys, weights, "granite"),
        embedding_scale=keys.number("embedding_scale", 0, zero=True) or 1.0,
        residual_scale=keys.number("residual_scale", 0, zero=True) or 1.0,
        logit_scale=1 / keys.number("logit_scale", 1),
    )
    if not keys.flag("rope.scaling.finetuned", True):  # Granite's files use this key to turn the rope off
        config = replace(config, ropes=()).with_layers(rope=[None] * len(config.layers))
    return take_decoder(config, weights, INTERLEAVED_GGUF)
