"""Nemotron-H, also sold as Nemotron Nano 2 and Nemotron 3: Mamba-2, a little attention with no rope, and squared ReLU.

The block that drafts further tokens (MTP) is left unused.
"""

from collections.abc import Callable
from dataclasses import replace

from relume.models import hf_config
from relume.models.blocks.attention import SelfAttention
from relume.models.blocks.experts import Experts
from relume.models.blocks.feed_forward import Dense
from relume.models.blocks.mamba2 import Mamba2
from relume.models.conventions import Convention
from relume.models.decoder import DecoderConfig
from relume.models.families import hybrid_config, nemotron_layers
from relume.models.metadata import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_HEADS, MAX_TAPS, MAX_WIDTH, Metadata
from relume.models.weights import Weights

_DEFAULTS = {"vocab_size": 131072, "hidden_size": 4096, "max_position_embeddings": 4096}
_DEFAULTS |= {"num_attention_heads": 32, "num_key_value_heads": 8}
_PATTERN = "hybrid_override_pattern"
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_NAMES = {
    **hybrid_config.mamba_names("mixer"),
    **{f"attn_{role}": f"mixer.{role}_proj" for role in "qkv"},
    "attn_output": "mixer.o_proj",
    "attn_norm": "norm",
    "ffn_norm": "norm",
    **{f"ffn_{role}": f"mixer.{role}_proj" for role in ("up", "down")},
    **{f"ffn_{role}_shexp": f"mixer.shared_experts.{role}_proj" for role in ("up", "down")},
    **{f"ffn_{role}.{{}}": f"mixer.experts.{{}}.{role}_proj" for role in ("up", "down")},
    **{f"ffn_{role}_exps.weight": f"mixer.experts.{role}_proj" for role in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    "output": "lm_head",
}


def from_hf(settings: Metadata, weights: Weights) -> DecoderConfig:
    settings = settings.with_defaults(_DEFAULTS).with_values(rms_norm_eps=settings.number("layer_norm_epsilon", 1e-5))
    settings.refuse("mlp_hidden_act", unless="relu2")
    settings.refuse("mamba_hidden_act", unless="silu")
    settings.refuse("attention_bias", unless=False)
    settings.refuse("sliding_window")
    readers: dict[str, Callable[[Metadata], nemotron_layers.Block]]
    readers = {"M": _mamba, "*": _attention, "-": _dense, "E": _experts}
    pairs = nemotron_layers.paired([readers[letter](settings) for letter in _pattern(settings)])
    config = hf_config.read_decoder(settings, "nemotron_h", pairs.mixers, pairs.feed_forwards)
    weights.discard_under("mtp.")
    return pairs.take(config, weights, _convention(settings, weights))


def _pattern(settings: Metadata) -> list[str]:
    """A letter for each of the file's layers."""
    for key in ("layers_block_type", "layer_types"):
        if key in settings:
            return hybrid_config.layer_kinds(settings, key, _LETTERS)
    if isinstance(pattern := settings.get(_PATTERN), str):
        settings = settings.with_values(**{_PATTERN: list(pattern)})
    return hybrid_config.layer_kinds(settings, _PATTERN, {letter: letter for letter in _LETTERS.values()})


def _mamba(settings: Metadata) -> Mamba2:
    def spelled(key: str, older: str) -> str:
        return older if older in settings else key

    heads = settings.count("mamba_num_heads", MAX_HEADS, 128)
    return Mamba2(
        heads,
        head_size=settings.count("mamba_head_dim", MAX_HEAD_SIZE, 64),
        state_size=settings.count("ssm_state_size", MAX_HEAD_SIZE, 128),
        groups=hybrid_config.count_groups(settings, spelled("n_groups", "mamba_n_groups"), heads, 8),
        taps=settings.count(spelled("conv_kernel", "mamba_d_conv"), MAX_TAPS, 4, least=2),
        norm_epsilon=hf_config.read_norm(settings).epsilon,
        taps_have_bias=settings.flag(spelled("use_conv_bias", "mamba_conv_bias"), True),
        least_step=hybrid_config.least_step(settings, spelled("time_step_limit", "mamba_dt_limit")),
    )


def _attention(settings: Metadata) -> SelfAttention:
    head_size = settings.get("head_dim", settings.get("attention_head_dim", 128))
    settings = settings.with_values(head_dim=head_size, num_hidden_layers=1)
    return replace(hf_config.read_attention(settings, partial_rope=True)[0], rope=None)


def _dense(settings: Metadata) -> Dense:
    return nemotron_layers.dense(settings.count("intermediate_size", MAX_WIDTH, 21504))


def _experts(settings: Metadata) -> Experts:
    settings.refuse("n_group", unless=1)
    count = settings.count("n_routed_experts", MAX_EXPERTS, 8)
    return nemotron_layers.experts(
        count,
        used=settings.count("num_experts_per_tok", count, 2),
        inner_width=settings.count("moe_intermediate_size", MAX_WIDTH),
        shared_width=settings.count("moe_shared_expert_intermediate_size", MAX_WIDTH),
        latent_width=settings.count("moe_latent_size", MAX_WIDTH, 0, least=0),
        renormalise=settings.flag("norm_topk_prob", True),
        scale=settings.number("routed_scaling_factor", 1),
    )


def _convention(settings: Metadata, weights: Weights) -> Convention:
    body = "model" if "model.norm_f.weight" in weights else "backbone"  # the first if transformers has resaved it
    names = _NAMES | {"token_embd": f"{body}.embeddings", "output_norm": f"{body}.norm_f"}
    biases = {"mamba_input", "mamba_output"} if settings.flag("use_bias", False) else set()
    biases |= {"up", "down", "latent_down", "latent_up"} if settings.flag("mlp_bias", False) else set()
    return Convention(body + ".layers.{}.", names, settings.flag("tie_word_embeddings", False), frozenset(biases))


MODEL_TYPES = {"nemotron_h": from_hf}
