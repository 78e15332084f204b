"""Qwen4: dense, and with experts and n-grams. Texts of a few dozen tokens are past what its attention sees."""

import re

import numpy as np

from tests.support.tiny_sizes import FULL, LINEAR, SIZES

_DENSE = {
    **SIZES,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 12,  # with fewer, many groups score zero, and the references have no rule for ties
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_MOE = {
    **_DENSE,
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [3],
    "ple_embed_dim": 64,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 2,
}
_PRIMES = [53, 59, 61, 67, 71, 73, 79, 83]  # from that base on

CONFIGS = {"qwen4_moe_text": _MOE}
HF_CONFIGS = {"qwen4_text": _DENSE, "qwen4_exp_text": _MOE}
VARIANTS = {"qwen4-sparse-last": ("qwen4_moe_text", {"layer_types": [LINEAR, LINEAR, FULL], "ple_layer_ids": [1]})}
HF_ONLY = {
    "qwen4-dense": ("qwen4_text", {}),
    "qwen4-two-tables": (
        "qwen4_exp_text",
        {"ple_layer_ids": [1, 3], "ple_embed_dim": 32, "indexer_compress_ratio": 2, "norm_topk_prob": False},
    ),
}
MISTAKES = [
    ("qwen4_moe_text", {"indexer_budget": 20}),
    ("qwen4_moe_text", {"indexer_compress_ratio": 2}),
    ("qwen4_moe_text", {"output_gate_type": "silu"}),
]
EXACT = ["qwen4_moe_text"]


def tensors(config, random):
    from tests.support.tiny_models import llama_like_shapes

    width, streams, index_size = config["hidden_size"], config["hc_count"], config["indexer_head_dim"]
    shapes = dict(llama_like_shapes(config | {"model_type": "qwen3_5_text"}))
    shapes = {name: shape for name, shape in shapes.items() if not re.search(r"layernorm|model\.norm", name)}
    gates = ["model.hyper_connection_mixer."]
    for layer, kind in enumerate(config["layer_types"]):
        at = f"model.layers.{layer}."
        for gate in (at + "attn_hyper_connection.", at + "mlp_hyper_connection."):
            shapes[gate + "block_inject_weight.weight"] = (streams, streams * width)
            gates.append(gate)
        if kind == FULL:
            at += "self_attn.indexer."
            shapes[at + "index_qk_proj.weight"] = ((config["indexer_n_heads"] + 1) * index_size, width)
            shapes |= {f"{at}{name}_layernorm.weight": (index_size,) for name in "qk"}
    for gate in gates:
        shapes[gate + "hc_norm.weight"] = (streams * width,)
        shapes[gate + "input_mix_weight_down.weight"] = (config["hc_lowrank"], streams * width)
        shapes[gate + "input_mix_weight_up.weight"] = (streams * width, config["hc_lowrank"])
    for name, shape in shapes.items():  # the streams' gates divide by their count
        yield name, random(name, *shape) * (streams if re.search("weight_down|inject", name) else 1)
    for number, layer in enumerate(config.get("ple_layer_ids", ())):
        yield from _ngram_tensors(config, random, f"model.layers.{layer - 1}.ple.", number)


def _ngram_tensors(config, random, at, number):
    width, inner, parts = config["hidden_size"], config["ple_embed_dim"], config["split_ngram_parts"]
    channels, heads = config["hc_count"] * width, (config["ngram_size"] - 1) * config["heads_per_ngram"]
    yield at + "key_proj.weight", random("key", channels, inner)
    yield at + "value_proj.weight", random("value", width, inner)
    yield at + "conv1d.weight", random("conv1d", channels, 1, config["ple_conv_kernel_size"])
    yield from ((f"{at}norm_{name}.weight", random("norm.weight", channels)) for name in ("key", "query", "conv"))
    at, sizes = at + "ple_embedding.", np.array(_PRIMES[number * heads :][:heads])
    yield at + "layer_multipliers", np.random.default_rng(number).integers(2**44, size=config["ngram_size"]) | 1
    yield at + "ngram_heads_vocab_sizes", sizes
    yield at + "ngram_heads_offsets", sizes.cumsum() - sizes
    rows = -(-sizes.sum() // 128) * 128
    for part in range(parts):
        yield f"{at}ngram_embedding.shard_{part}.weight", random("embed_tokens", rows // parts, inner // heads)


_NAMES = {
    r"model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    r"hc_norm|input_mix_weight_|block_inject_weight": lambda match: {"h": "norm", "i": "", "b": "inject"}[match[0][0]],
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"self_attn\.indexer\.index_qk": "indexer.q",
    r"model\.layers": "blk",
}


def to_gguf(model):
    """The gguf package does not know the names of the tensors that Qwen3.5 lacks."""
    from tests.support.tiny_gguf import llama_like_gguf
    from tests.support.tiny_models import TinyModel

    config = model.config
    own = {name: values for name, values in model.tensors.items() if re.search(r"hyper|\.ple\.|indexer", name)}
    shared = {name: values for name, values in model.tensors.items() if name not in own}
    made = llama_like_gguf(TinyModel(config | {"model_type": "qwen3_5_moe_text", "mtp_num_hidden_layers": 0}, shared))
    made.architecture, ratio = "qwen4exp", config["indexer_compress_ratio"]
    made.keys |= {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "attention.compress_ratios": [ratio * (kind == FULL) for kind in config["layer_types"]],
    }
    _add_ngrams(made, config, {name.partition("ple_embedding.")[2]: values for name, values in own.items()})
    for name, values in own.items():
        if "ple_embedding" in name:
            continue
        for pattern, replacement in _NAMES.items():
            name = re.sub(pattern, replacement, name, count=1)
        if "q_proj" in name:
            values, made.tensors[name.replace("q_proj", "k_proj")] = np.split(values, [-config["indexer_head_dim"]])
        made.tensors[name] = values + 1 if "norm" in name else values.squeeze()
    return made


def _add_ngrams(made, config, tensors):
    table = np.concatenate([values for name, values in tensors.items() if "shard" in name])
    made.tensors["per_layer_token_embd.weight"] = table
    made.keys |= {
        "ple.layers": [layer - 1 for layer in config["ple_layer_ids"]],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.layer_multipliers": tensors["layer_multipliers"],
        "ple.head_offsets": tensors["ngram_heads_offsets"],
        "ple.head_vocab_sizes": tensors["ngram_heads_vocab_sizes"],
        "embedding_length_per_layer_input": table.shape[1],
    }
