"""Mistral: Llama with a sliding window. Mixtral: that with experts. As GGUF files, both are llama."""

from dataclasses import replace

from relume.models import hf_config
from relume.models.config import DecoderConfig
from relume.models.layout import hf_layout, take_decoder
from relume.models.settings import Settings
from relume.models.weights import Weights

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
MIXTRAL_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2}


def mistral_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "sliding_window": 4096})
    return take_decoder(_read_config(settings, "mistral"), weights, hf_layout(settings))


def mixtral_from_hf(settings: Settings, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | MIXTRAL_DEFAULTS)
    config = _read_config(settings, "mixtral")
    config = config.with_layers(mixture=[hf_config.read_mixture(settings, renormalise=True)] * len(config.layers))
    layout = hf_layout(settings)
    if "model.layers.0.block_sparse_moe.gate.weight" in weights:
        gate, up, down = (f"block_sparse_moe.experts.{{}}.{name}.weight" for name in ("w1", "w3", "w2"))
        layout = replace(layout, router="block_sparse_moe.gate", each_expert=(gate, up, down))
    return take_decoder(config, weights, layout)


def _read_config(settings: Settings, architecture: str) -> DecoderConfig:
    config = hf_config.read_config(settings, architecture)
    return config.with_layers(window=hf_config.read_windows(settings, [True] * len(config.layers)))
