"""Every family against transformers and llama.cpp, on tiny random models."""

import json
from functools import cache

import numpy as np
import pytest

from tests.support import families
from tests.support.logits import distance, llama_cpp_logits, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import CONFIGS, tiny_model
from tests.support.tiny_sizes import FULL, LINEAR, ORIGINAL_CONTEXT, SLIDING, WINDOW
from tests.support.tiny_tokenizer import VOCAB_SIZE

# Longer than the window and the original context.
TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()

# In standard deviations of the logits. Keys and values are stored as F16, which rounds each by up to 0.0005 of itself.
TOLERANCE = 0.02

ORIGINAL = {"original_max_position_embeddings": ORIGINAL_CONTEXT}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}
YARN = {"type": "yarn", "factor": 4.0, **ORIGINAL}
LONGROPE = {"type": "longrope", "short_factor": [1, 1.1, 1.2, 1.3, 1.5, 2], "long_factor": [1.5, 2, 3, 5, 8, 13]}
PHI4 = {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "sliding_window": None, **ORIGINAL}

BOTH_FORMATS = {
    **{model_type: (model_type, {}) for model_type in CONFIGS},
    **families.merged("VARIANTS"),
    "llama-3-rope": ("llama", {"rope_scaling": LLAMA3, "tie_word_embeddings": True}),
    "llama-linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-odd-sizes": (
        "llama",
        {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 100},
    ),
    "qwen2-yarn": ("qwen2", {"rope_scaling": YARN, "max_position_embeddings": 4 * ORIGINAL_CONTEXT}),
    "phi-longrope": ("phi3", PHI4),
    "qwen3.5-layer-types": (
        "qwen3_5_text",
        {
            "layer_types": [FULL, LINEAR, FULL],
            "num_hidden_layers": 3,
            "mtp_num_hidden_layers": 0,
            "linear_num_key_heads": 6,
        },
    ),
}
# Options that GGUF has no key for.
HF_ONLY = {
    **families.merged("HF_ONLY"),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-dynamic": ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}),
    "llama-yarn-options": (
        "llama",
        {
            "rope_scaling": {
                **YARN,
                "beta_fast": 4,
                "beta_slow": 0.1,
                "truncate": False,
                "mscale": 2,
                "mscale_all_dim": 1,
            }
        },
    ),
    "ministral": ("mistral", {"layer_types": [FULL, SLIDING]}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        {"norm_topk_prob": False, "mlp_only_layers": [0], "use_sliding_window": True, "sliding_window": WINDOW},
    ),
    "gemma3-pattern": (
        "gemma3_text",
        {"sliding_window_pattern": 3, "query_pre_attn_scalar": 20, "rope_local_base_freq": 300.0},
    ),
    "phi-early-longrope": ("phi3", {**PHI4, "rope_scaling": {**LONGROPE, "type": "yarn"}}),
    "smollm3-window": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW}),
    "qwen3.5-odd-sizes": (
        "qwen3_5_text",
        {"linear_key_head_dim": 24, "linear_value_head_dim": 10, "linear_conv_kernel_dim": 3, "attention_bias": True},
    ),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "gelu"}),
}
CASES = BOTH_FORMATS | HF_ONLY


def build(case):
    model_type, config = CASES[case]
    return tiny_model(model_type, **config)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Gives a case's model in transformers, and its logits."""

    @cache
    def of(case):
        model = load_transformers(build(case).save(tmp_path_factory.mktemp("reference")))
        return model, transformers_logits(model, TOKENS)

    return of


@pytest.mark.parametrize(
    ("case", "form"),
    [
        (case, form)
        for case in CASES
        for form in ("published", "resaved", "gguf")
        if form != "gguf" or case in BOTH_FORMATS
    ],
)
def test_logits_are_those_of_transformers(case, form, reference, tmp_path):
    model, expected = reference(case)
    path = build(case).save_gguf(tmp_path / "model.gguf") if form == "gguf" else build(case).save(tmp_path)
    if form == "resaved":  # in today's spelling of config keys and expert tensors
        model.save_pretrained(path, save_original_format=False)
        assert "rope_theta" not in json.loads((path / "config.json").read_text())
    assert distance(relume_logits(path, TOKENS), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "mistake"),
    [
        ("llama", {"rope_theta": 10000.0}),
        ("llama-3-rope", {"rope_scaling": {**LLAMA3, "high_freq_factor": 8.0}}),
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("qwen2-yarn", {"rope_scaling": {**YARN, "attention_factor": 1.0}}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_5_text", {"rope_scaling": {"partial_rotary_factor": 0.5}}),
        ("qwen3_5_moe_text", {"num_experts_per_tok": 2}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma3_text", {"rope_scaling": None}),
        ("gemma3_text", {"rope_local_base_freq": 5000.0}),
        ("phi-longrope", {"original_max_position_embeddings": 2048}),
        ("granite", {"residual_multiplier": 0.5}),
        ("smollm3", {"no_rope_layer_interval": 5}),
        *families.joined("MISTAKES"),
    ],
)
def test_a_small_mistake_is_far_outside_the_tolerance(case, mistake, reference, tmp_path):
    model = build(case)
    model.config |= mistake
    assert distance(relume_logits(model.save(tmp_path), TOKENS), reference(case)[1]) > 10 * TOLERANCE


def test_longrope_takes_its_factors_from_the_context(reference, tmp_path):
    path, short = build("phi-longrope").save(tmp_path), TOKENS[:ORIGINAL_CONTEXT]
    expected = transformers_logits(reference("phi-longrope")[0], short)
    assert distance(relume_logits(path, short, max_context=ORIGINAL_CONTEXT), expected) < TOLERANCE
    assert distance(relume_logits(path, short, max_context=ORIGINAL_CONTEXT + 1), expected) > 10 * TOLERANCE


def test_a_stored_output_matrix_wins_over_tying(tmp_path):
    model = build("llama")
    model.config["tie_word_embeddings"] = True
    expected = transformers_logits(load_transformers(model.save(tmp_path)), TOKENS)
    assert distance(relume_logits(tmp_path, TOKENS), expected) < TOLERANCE


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", part)) for part in ("attn_q", "attn_k", "attn_v")]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def merge(tensors, whole, first, second, axis=0):
    for name in [name for name in tensors if f".{first}." in name]:
        parts = [tensors.pop(name), tensors.pop(name.replace(first, second))]
        tensors[name.replace(first, whole)] = np.concatenate(parts, axis)


def merge_delta_net(tensors):
    merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
    merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def merge_experts(tensors):
    merge(tensors, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)


QWEN3_5_SPELLINGS = [("qwen3_5_text", merge_delta_net), ("qwen3_5_text", fuse_qkv), ("qwen3_5_moe_text", merge_experts)]


def unstack_experts(tensors):
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): expert for index, expert in enumerate(tensors.pop(name))}


@pytest.mark.parametrize(
    ("case", "change"),
    [("llama-biases", fuse_qkv), ("qwen2", fuse_qkv), ("mixtral", unstack_experts), *QWEN3_5_SPELLINGS],
)
def test_other_gguf_spellings(case, change, reference, tmp_path):
    model = to_gguf(build(case))
    change(model.tensors)
    assert distance(relume_logits(model.save(tmp_path / "model.gguf"), TOKENS), reference(case)[1]) < TOLERANCE


def test_head_counts_may_vary_by_layer(reference, tmp_path):
    """A layer that stores each KV head twice computes the same."""
    model = to_gguf(build("llama"))
    model.keys["attention.head_count_kv"] = [2, 4]
    for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight"):
        model.tensors[name] = model.tensors[name].reshape(2, 16, -1).repeat(2, axis=0).reshape(64, -1)
    assert distance(relume_logits(model.save(tmp_path / "model.gguf"), TOKENS), reference("llama")[1]) < TOLERANCE


@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_the_parts_of_a_matrix_may_differ_in_type(case, reference, tmp_path):
    """Q8_0 rounds weights and activations by about 1%, and a token may change experts: so, the typical logit."""
    path = build(case).save_gguf(
        tmp_path / "model.gguf", lambda name: "Q8_0" if "_k." in name or "_up" in name else "F16"
    )
    expected = reference(case)[1]
    assert np.median(np.abs(relume_logits(path, TOKENS) - expected)) / expected.std() < TOLERANCE


@pytest.mark.peer
@pytest.mark.parametrize("case", [case for case in BOTH_FORMATS if case not in families.joined("NO_PEER")])
def test_logits_are_those_of_llama_cpp(case, tmp_path):
    path = build(case).save_gguf(tmp_path / "model.gguf")
    tokens = TOKENS[:WINDOW] if case in ("mistral", "phi3") else TOKENS  # llama.cpp gives these no window
    assert distance(relume_logits(path, tokens), llama_cpp_logits(path, tokens)) < TOLERANCE


@pytest.mark.peer
@pytest.mark.parametrize(("case", "change"), QWEN3_5_SPELLINGS)
def test_llama_cpp_reads_merged_tensors_alike(case, change, tmp_path):
    model = to_gguf(build(case))
    change(model.tensors)
    path = model.save(tmp_path / "model.gguf")
    assert distance(relume_logits(path, TOKENS), llama_cpp_logits(path, TOKENS)) < TOLERANCE
