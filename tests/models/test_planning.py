"""What `plan_model` makes of files as they come, and how it refuses those that it cannot run."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relume.backends.caches import KVGroup
from relume.formats.checkpoint import Checkpoint
from relume.formats.tensors import StoredTensor, TensorType
from relume.models.blocks.attention import SelfAttention
from relume.models.config_json import from_json, to_json
from relume.models.families import plan_model
from relume.types.errors import ModelError
from tests.support import families
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import CONFIGS, WINDOW, tiny_model

KINDS = ("safetensors", "gguf")
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}


def stored(name, values):
    return StoredTensor(name, TensorType.F32, values.shape, np.array(values, np.float32).ravel().view(np.uint8))


def checkpoint_of(model, kind):
    keys, tensors = model.config, model.tensors
    if kind == "gguf":
        file = to_gguf(model)
        keys = {f"{file.architecture}.{key}": value for key, value in file.keys.items()}
        keys["general.architecture"], tensors = file.architecture, file.tensors
    integers = {name: tuple(values.tolist()) for name, values in tensors.items() if values.dtype == np.int64}
    floats = {name: stored(name, values) for name, values in tensors.items() if name not in integers}
    return Checkpoint(kind, keys, floats, integers=integers)


@cache
def _original(model_type, kind):
    return checkpoint_of(tiny_model(model_type), kind)


def checkpoint(model_type, kind, keys=None):
    original = _original(model_type, kind)
    return Checkpoint(kind, original.metadata | (keys or {}), dict(original.tensors), integers=original.integers)


def refusal(checkpoint):
    with pytest.raises(ModelError) as error:
        plan_model(checkpoint)
    message = str(error.value)
    assert message.isprintable() and len(message) < 400
    return message


def contents(plan):
    matrices = {name: b"".join(part.read().tobytes() for part in parts) for name, parts in plan.matrices.items()}
    return plan.config, matrices, {name: values.tolist() for name, values in plan.vectors.items()}


every_family = pytest.mark.parametrize(("model_type", "kind"), [(name, kind) for name in CONFIGS for kind in KINDS])


@every_family
def test_a_config_survives_json(model_type, kind):
    config = plan_model(checkpoint(model_type, kind)).config
    assert from_json(json.loads(json.dumps(to_json(config)))) == config


@every_family
def test_every_tensor_is_needed_and_its_shape_checked(model_type, kind):
    optional = getattr(families.BY_MODEL_TYPE.get(model_type), "OPTIONAL", None)
    for name, tensor in _original(model_type, kind).tensors.items():
        if optional and re.search(optional, name):
            continue
        if model_type.startswith("qwen3_5") and name.startswith(("mtp.", "blk.5.")):
            continue  # the block that drafts
        changed = checkpoint(model_type, kind)
        changed.tensors[name] = stored(name, np.zeros((*tensor.shape[:-1], tensor.shape[-1] + 1)))
        assert f"{name!r} has shape" in refusal(changed)
        del changed.tensors[name]
        if name != "output.weight":  # without which a GGUF is tied
            assert "lacks tensor" in refusal(changed) or "has shape" in refusal(changed)


@every_family
def test_an_unknown_tensor_is_refused(model_type, kind):
    changed = checkpoint(model_type, kind)
    changed.tensors["extra\n.weight"] = stored("extra\n.weight", np.zeros(4))
    assert r"'extra\n.weight', which its architecture has no use for" in refusal(changed)


@pytest.mark.parametrize(
    ("model_type", "keys", "cause"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba' architecture; use one of"),
        ("llama", {"model_type": None}, "does not set model_type"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads to 0"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers to 1000000000"),
        ("llama", {"num_hidden_layers": 3}, "lacks tensor 'model.layers.2."),
        ("llama", {"num_hidden_layers": 1}, "tensor 'model.layers.1."),
        ("llama", {"hidden_size": "64"}, "hidden_size to '64'"),
        ("llama", {"hidden_size": True}, "hidden_size to True"),
        ("llama", {"num_key_value_heads": 3}, "a divisor of the 4 attention heads"),
        ("llama", {"head_dim": 15}, "even head size"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps to nan"),
        ("llama", {"rope_theta": 1}, "rope_theta to 1.0, where Relume needs a number above 1"),
        ("llama", {"rope_theta": "n/a"}, "sets rope_theta to 'n/a'"),
        ("mixtral", {"rope_theta": None}, "does not set rope_theta"),
        ("mixtral", {"rope_parameters": {"rope_theta": None}}, "does not set rope_parameters.rope_theta"),
        ("mixtral", {"rms_norm_eps": None}, "does not set rms_norm_eps"),
        ("llama", {"hidden_act": "relu2"}, "hidden_act to 'relu2'"),
        ("llama", {"attention_bias": True}, "lacks tensor 'model.layers.0.self_attn.q_proj.bias'"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor to 0.5"),
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "does not set rope_scaling.factor"),
        ("llama", {"rope_scaling": {**YARN, "llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta"),
        ("llama", {"rope_scaling": {"mrope_section": [2, 2, 2]}}, "sum to 8"),
        ("mistral", {"layer_types": ["full_attention", "linear_attention"]}, "layer_types"),
        ("mixtral", {"num_experts_per_tok": 5}, "from 1 to 4"),
        ("qwen3_moe", {"moe_intermediate_size": 24}, "multiples of 16"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "a divisor of the 6 value heads"),
        ("qwen3_5_text", {"linear_conv_kernel_dim": 1}, "from 2 to 16"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate to False"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ("qwen3_5_text", {"rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved to False"),
        ("qwen3_5_text", {"full_attention_interval": 5}, "lacks tensor 'model.layers.3.linear_attn."),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob to False"),
        ("qwen2", {"rope_scaling": {"mrope_interleaved": True}}, "mrope_interleaved to True"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"partial_rotary_factor": 2}, "partial_rotary_factor to 2"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1], "long_factor": [1]}}, "list of 8 positive"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"n_positions": 512}, "'transformer.wpe.weight' has shape (256, 64)"),
    ],
)
def test_a_bad_config_json_names_its_cause(model_type, keys, cause):
    assert cause in refusal(checkpoint(model_type, "safetensors", keys))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "clip"}, "mmproj"),
        ({"general.architecture": "bert"}, "'bert' architecture"),
        ({"prism.hadamard.version": 1}, "Hadamard rotation"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"llama.block_count": 2**32 - 1}, "llama.block_count to 4294967295"),
        ({"llama.attention.head_count": 0}, "llama.attention.head_count to 0"),
        ({"llama.attention.head_count_kv": [2, 3]}, "a divisor of the 4 attention heads"),
        ({"llama.feed_forward_length": [96]}, "one for each of 2 layers"),
        ({"llama.attention.value_length": 8}, "llama.attention.value_length to 8"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.pooling_type": 3}, "llama.pooling_type"),
        ({"llama.rope.dimension_count": 32}, "from 1 to 16"),
        ({"llama.rope.dimension_count": 8}, "only part of a head"),
        ({"llama.rope.scaling.type": "longrope"}, "lacks tensor 'rope_factors_short.weight'"),
        ({"llama.expert_count": 4}, "does not set llama.expert_used_count"),
    ],
)
def test_bad_gguf_keys_name_their_cause(keys, cause):
    assert cause in refusal(checkpoint("llama", "gguf", keys))


@pytest.mark.parametrize(
    ("model_type", "kind", "name", "stored_as", "size", "cause"),
    [
        ("llama", "gguf", "output_norm.weight", TensorType.Q8_0, 68, "must be F32, F16 or BF16"),
        ("llama", "gguf", "blk.0.attn_q.weight", TensorType.Q4_K, 16 * 144, "not whole rows of Q4_K"),
        ("llama", "gguf", "blk.0.attn_q.weight", TensorType.F32, 100, "not whole rows of F32"),
        (
            "mixtral",
            "safetensors",
            "model.layers.0.block_sparse_moe.experts.1.w1.weight",
            TensorType.F16,
            96 * 128,
            "differ in type",
        ),
    ],
)
def test_a_tensor_of_the_wrong_type_is_refused(model_type, kind, name, stored_as, size, cause):
    changed = checkpoint(model_type, kind)
    changed.tensors[name] = replace(changed.tensors[name], type=stored_as, data=np.zeros(size, np.uint8))
    assert cause in refusal(changed)


def test_an_integer_weight_is_refused_by_its_type():
    changed = checkpoint("llama", "safetensors")
    changed.other_tensors[changed.tensors.pop("lm_head.weight").name] = "I8"
    assert "'lm_head.weight' has type 'I8'" in refusal(changed)


@pytest.mark.parametrize("divisor", [0, -1, np.nan])
def test_rope_divisors_must_be_positive(divisor):
    changed = checkpoint("llama", "gguf")
    changed.tensors["rope_freqs.weight"] = stored("rope_freqs.weight", np.full(8, divisor))
    assert "must hold positive numbers" in refusal(changed)


def test_the_original_gpt2_files_have_no_prefix_and_hold_masks():
    old = checkpoint("gpt2", "safetensors")
    old.tensors = {name.removeprefix("transformer."): tensor for name, tensor in old.tensors.items()}
    old.tensors["h.0.attn.masked_bias"] = stored("h.0.attn.masked_bias", np.array(-1e4))
    old.other_tensors["h.0.attn.bias"] = "BOOL"
    assert contents(plan_model(old)) == contents(plan_model(checkpoint("gpt2", "safetensors")))


def test_either_of_two_tied_tensors_may_be_the_one_saved():
    changed = checkpoint("qwen2", "safetensors")
    changed.tensors["lm_head.weight"] = changed.tensors.pop("model.embed_tokens.weight")
    assert contents(plan_model(changed)) == contents(plan_model(checkpoint("qwen2", "safetensors")))


def test_gguf_counts_may_be_lists_with_one_entry_a_layer():
    lists = {
        "llama.attention.head_count": [4, 4],
        "llama.attention.head_count_kv": [2, 2],
        "llama.feed_forward_length": [96, 96],
    }
    assert plan_model(checkpoint("llama", "gguf", lists)).config == plan_model(checkpoint("llama", "gguf")).config


@pytest.mark.parametrize("pattern", [3, [True, True, False, True, True, False, True]])
def test_a_gguf_may_give_gemmas_sliding_layers(pattern):
    config = plan_model(checkpoint("gemma3_text", "gguf", {"gemma3.attention.sliding_window_pattern": pattern})).config
    local, whole = config.stack.ropes
    mixers = [(layer.mixer.window, layer.mixer.rope) for layer in config.stack.layers]
    assert mixers == [(WINDOW, local), (WINDOW, local), (0, whole)] * 2 + [(WINDOW, local)]
    assert (local.frequencies[0], whole.frequencies[0]) == (1, 1 / 8)


def test_layers_that_remember_alike_form_a_cache_group():
    stack = plan_model(checkpoint("gemma3_text", "gguf")).config.stack
    assert stack.within(WINDOW + 1).cache_groups == [KVGroup(6, 2, 32, WINDOW), KVGroup(1, 2, 32)]
    assert stack.within(WINDOW).cache_groups == [KVGroup(7, 2, 32)]


@pytest.mark.parametrize(("model_type", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_gemma_27b_scales_attention_by_width_over_heads(model_type, layers):
    config = plan_model(checkpoint_of(tiny_model(model_type, num_hidden_layers=layers), "gguf")).config
    assert {(layer.mixer.head_size, layer.mixer.scale) for layer in config.stack.layers} == {(32, 1 / 4)}


@pytest.mark.parametrize("kind", KINDS)
def test_yarn_lengthens_the_context(kind):
    assert plan_model(checkpoint_of(tiny_model("qwen2", rope_scaling=YARN), kind)).config.context_length == 8192


@pytest.mark.parametrize(
    ("key", "value", "scale"), [("attn_factor", 0.8782488562869419, 1), ("attention_factor", 1.3, 1.3)]
)
def test_both_formats_agree_on_yarns_scale(key, value, scale):
    """The first case is DeepSeek-R1-0528-Qwen3-8B, whose factor cancels YaRN's own."""
    model = tiny_model("qwen3", rope_scaling={**YARN, key: value})
    folder, file = (checkpoint_of(model, kind) for kind in KINDS)
    file.metadata["qwen3.rope.scaling.yarn_attn_factor"] = value
    scales = [plan_model(source).config.stack.ropes[0].scale for source in (folder, file)]
    assert scales == pytest.approx([scale, scale])


@pytest.mark.parametrize("model_type", ["qwen2", "phi3"])
def test_scaling_added_by_hand_to_a_newer_config_keeps_its_base(model_type):
    older = checkpoint(model_type, "safetensors", {"rope_scaling": YARN})
    newer = checkpoint(model_type, "safetensors", {"rope_scaling": YARN})
    newer.metadata["rope_parameters"] = {"rope_type": "default", "rope_theta": newer.metadata.pop("rope_theta")}
    assert plan_model(newer).config == plan_model(older).config


def test_an_original_context_of_zero_is_none():
    zero = checkpoint("llama", "gguf", {"llama.rope.scaling.original_context_length": 0})
    assert plan_model(zero).config == plan_model(checkpoint("llama", "gguf")).config


def test_ollamas_gemma3_keys():
    ollama = checkpoint(
        "gemma3_text", "gguf", {"gemma3.rope.local.freq_base": 1e4, "gemma3.final_logit_softcapping": 30}
    )
    ollama.metadata["gemma3.rope.global.freq_base"] = ollama.metadata.pop("gemma3.rope.freq_base")
    assert plan_model(ollama).config == plan_model(checkpoint("gemma3_text", "gguf")).config


def test_matrices_are_views_of_the_file_unless_rearranged():
    source = checkpoint("llama", "gguf")
    parts = plan_model(source).matrices["layers.0.qkv"]
    files = [source.tensors[f"blk.0.attn_{name}.weight"].data for name in "qkv"]
    assert all(part.spent(0, part.rows)[0] is data for part, data in zip(parts, files, strict=True))
    assert [np.shares_memory(part.read(), data) for part, data in zip(parts, files, strict=True)] == [
        False,
        False,
        True,
    ]


ROPE_KEYS = ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
ROPE_KEYS += ("low_freq_factor", "high_freq_factor", "short_factor", "long_factor", "mrope_section", "rope_theta")
OPTIONAL_KEYS = {
    "safetensors": [
        "head_dim",
        "layer_types",
        "rope_parameters",
        "rope_scaling",
        "partial_rotary_factor",
        "no_rope_layers",
        "mlp_only_layers",
    ],
    "gguf": [
        "attention.key_length",
        "attention.sliding_window_pattern",
        "rope.scaling.type",
        "rope.scaling.factor",
        "rope.dimension_sections",
        "expert_count",
    ],
}
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-1, 70)
    | st.integers()
    | st.floats()
    | st.sampled_from(["yarn", "\n", 10**400, 1e-12, 1e12])
)
VALUES = SCALARS | st.lists(SCALARS, max_size=8) | st.dictionaries(st.sampled_from(["full_attention", "\n"]), SCALARS)
ROPES = st.fixed_dictionaries(
    {"type": st.sampled_from(["linear", "llama3", "yarn", "longrope"])},
    optional=dict.fromkeys(ROPE_KEYS, st.integers(1, 8) | st.floats(1e-12, 1e12) | VALUES),
)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.sampled_from(list(CONFIGS)), st.sampled_from(KINDS), st.data())
def test_any_config_gives_a_sound_plan_or_a_model_error(model_type, kind, data):
    changed = checkpoint(model_type, kind)
    prefix = changed.metadata["general.architecture"] + "." if kind == "gguf" else ""
    keys = st.sampled_from([*changed.metadata, *(prefix + key for key in OPTIONAL_KEYS[kind])])
    changed.metadata |= data.draw(
        st.dictionaries(keys, VALUES, max_size=2) | st.fixed_dictionaries({"rope_scaling": ROPES})
    )
    try:
        plan = plan_model(changed)
    except ModelError:
        refusal(changed)
        return
    json.dumps(to_json(plan.config), allow_nan=False)
    for index, layer in enumerate(plan.config.stack.layers):
        if isinstance(mixer := layer.mixer, SelfAttention):
            assert mixer.heads % mixer.kv_heads == 0
            kv_matrices = 0 if mixer.cache_source is not None else 1 if mixer.values_from == "keys" else 2
            heads = mixer.heads * (1 + mixer.gated) + kv_matrices * mixer.kv_heads
            assert sum(part.rows for part in plan.matrices[f"layers.{index}.qkv"]) == heads * mixer.head_size
        if isinstance(mixer, SelfAttention) and (rope := mixer.rope):
            assert 2 * len(rope.frequencies) == 2 * len(rope.axes) <= mixer.head_size
            assert set(rope.axes) <= {0, 1, 2}
