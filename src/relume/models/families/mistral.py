"""Mistral: Llama with a sliding window. Mixtral: that with experts. As GGUF files, both are llama."""

from relume.models import hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.conventions import hf_convention, take_decoder
from relume.models.decoder import DecoderConfig
from relume.models.metadata import Metadata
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
_OLDER_EXPERTS = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate.{}": "block_sparse_moe.experts.{}.w1",
    "ffn_up.{}": "block_sparse_moe.experts.{}.w3",
    "ffn_down.{}": "block_sparse_moe.experts.{}.w2",
}


def mistral_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults({**DEFAULTS, "sliding_window": 4096})
    config = hf_config.read_decoder(settings, "mistral", _attention(settings), hf_config.read_dense(settings))
    return take_decoder(config, weights, hf_convention(settings))


def mixtral_from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(DEFAULTS | MIXTRAL_DEFAULTS)
    experts = hf_config.read_experts(settings, "intermediate_size", renormalise=True)
    config = hf_config.read_decoder(settings, "mixtral", _attention(settings), experts)
    names = _OLDER_EXPERTS if "model.layers.0.block_sparse_moe.gate.weight" in weights else {}
    return take_decoder(config, weights, hf_convention(settings).with_names(names))


def _attention(settings: Metadata) -> list[SelfAttention]:
    attention = hf_config.read_attention(settings)
    return hf_config.with_windows(settings, attention, [True] * len(attention))


MODEL_TYPES = {"ministral": mistral_from_hf, "mistral": mistral_from_hf, "mixtral": mixtral_from_hf}
