"""GGUFs that differ from the tests' usual ones: Ollama's, and what llama.cpp's converter writes in other set-ups."""

import numpy as np
import pytest

from relume.types.errors import ModelError
from tests.support.cases import TOKENS, TOLERANCE, build, expected
from tests.support.logits import distance, relume_logits
from tests.support.tiny_gguf import to_gguf

NEMOTRON = "nemotron_h"


def rename(file, old, new):
    file.tensors = {name.replace(old, new): values for name, values in file.tensors.items()}


def add_unused(file, *names):
    file.tensors |= {name + ".weight": np.ones((4, 4)) for name in names}


def as_ollamas_gemma4(file):
    add_unused(file, "v.patch_embd", "a.conv1d.0", "mm.input_projection", "model.vision_tower.std_bias")
    file.keys["attention.head_count_kv"] = 2


def as_ollamas_gemma4_mixture(file):
    rename(file, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    del file.keys["expert_feed_forward_length"]


def with_gate_and_up_apart(file):
    as_ollamas_gemma4_mixture(file)
    for name in [name for name in file.tensors if "gate_up" in name]:
        halves = np.split(file.tensors.pop(name), 2, axis=1)
        file.tensors |= {name.replace("gate_up", role): half for role, half in zip(("gate", "up"), halves, strict=True)}


def with_q_k_and_v_fused(file):
    for name in [name for name in file.tensors if ".attn_q." in name]:
        parts = [file.tensors.pop(name.replace("attn_q", "attn_" + role)) for role in "qkv"]
        file.tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)


def as_ollamas_gpt_oss(file):
    file.architecture = "gptoss"
    del file.keys["expert_feed_forward_length"], file.keys["rope.scaling.type"]
    rename(file, "attn_output", "attn_out")
    rename(file, "attn_sinks.weight", "attn_sinks")
    rename(file, "post_attention_norm", "ffn_norm")


def with_only_ollamas_name_for_gpt_oss(file):
    file.architecture = "gptoss"


def as_ollamas_older_gpt_oss(file):
    """The rows of gate and up take turns."""
    as_ollamas_gpt_oss(file)
    with_q_k_and_v_fused(file)
    for name in [name for name in file.tensors if "gate_exps" in name]:
        both = np.stack([file.tensors.pop(name), file.tensors.pop(name.replace("gate", "up"))], axis=2)
        file.tensors[name.replace("gate", "gate_up")] = both.reshape(len(both), -1, *both.shape[3:])


def as_ollamas_ministral(file):
    add_unused(file, "v.patch_conv", "mm.norm")
    file.keys["rope.scaling_beta"] = file.keys.pop("attention.temperature_scale")
    file.keys["rope.scaling.mscale_all_dim"] = file.keys.pop("rope.scaling.yarn_log_multiplier")
    file.keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}


def as_ollamas_glm(file):
    """Its two pairs of keys for the heads' sizes have each other's meaning."""
    file.architecture, keys = "glm4moelite", file.keys
    keys["attention.head_count_kv"] = keys["attention.head_count"]
    for key in ("attention.key_length", "attention.value_length"):
        keys[key], keys[key + "_mla"] = keys[key + "_mla"], keys[key]


def as_ollamas_lfm2(file):
    rename(file, "token_embd_norm", "output_norm")
    file.keys["feed_forward_length"] = 130
    add_unused(file, "v.patch_embd", "mm.1")


def as_ollamas_super(file):
    rename(file, "ffn_latent_down", "ffn_latent_in")
    rename(file, "ffn_latent_up", "ffn_latent_out")
    del file.keys["moe_latent_size"]
    add_unused(file, "mtp.layers.1.mixer.experts.0.up_proj")


def as_ollamas_omni(file):
    file.architecture = "nemotron_h_omni"
    add_unused(file, "v.patch_embd", "a.conv1d.0", "mm.1")


def with_a_drafting_block(file):
    add_unused(file, "blk.6.nextn.eh_proj", "blk.6.attn_q")
    file.keys |= {"block_count": 7, "nextn_predict_layers": 1}
    file.keys["attention.head_count_kv"].append(2)
    file.keys["feed_forward_length"].append(32)


def with_a_rope_wider_than_a_head(file):
    file.keys["rope.dimension_count"] = 45


def with_a_mixtures_keys(file):
    file.architecture = "nemotron_h_moe"
    file.keys |= {"feed_forward_length": [0] * 6, "expert_count": 8, "expert_used_count": 2}


def without_group_sizes(file):
    file.keys["attention.compress_ratios"] = [0, 0, 0]


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("gemma4_text", as_ollamas_gemma4),
        ("gemma4_text", with_q_k_and_v_fused),
        ("gemma4-mixture", as_ollamas_gemma4_mixture),
        ("gemma4-mixture", with_gate_and_up_apart),
        ("gpt-oss-ramp", as_ollamas_gpt_oss),
        ("gpt-oss-ramp", with_only_ollamas_name_for_gpt_oss),
        ("ministral3", as_ollamas_ministral),
        ("glm4_moe_lite", as_ollamas_glm),
        ("lfm2", as_ollamas_lfm2),
        ("nemotron-latent", as_ollamas_super),
        (NEMOTRON, as_ollamas_omni),
        (NEMOTRON, with_a_drafting_block),
        (NEMOTRON, with_a_rope_wider_than_a_head),
        ("nemotron-dense", with_a_mixtures_keys),
        ("qwen4_moe_text", without_group_sizes),
    ],
)
def test_other_writers_files(case, change, tmp_path):
    file = to_gguf(build(case))
    change(file)
    assert distance(relume_logits(file.save(tmp_path / "model.gguf"), TOKENS), expected(case)) < TOLERANCE


def test_a_wrong_count_of_drafting_blocks_drops_no_layer_silently(tmp_path):
    file = to_gguf(build(NEMOTRON))
    file.keys["nextn_predict_layers"] = 1
    with pytest.raises(ModelError, match=r"'blk\.5\..* no use for"):
        relume_logits(file.save(tmp_path / "model.gguf"), TOKENS)


def test_ollamas_merged_experts_give_the_logits_of_separate_ones(tmp_path):
    def logits(change):
        file = to_gguf(build("gpt_oss"))
        change(file)
        path = file.save(tmp_path / f"{change.__name__}.gguf", lambda name: "MXFP4" if "_exps" in name else "F32")
        return relume_logits(path, TOKENS)

    assert distance(logits(as_ollamas_older_gpt_oss), logits(as_ollamas_gpt_oss)) < 1e-4


def with_merged_experts_of_an_unknown_writer(file):
    as_ollamas_older_gpt_oss(file)
    file.architecture = "gpt-oss"


def without_yarn(file):
    as_ollamas_ministral(file)
    del file.keys["rope.scaling.type"], file.keys["rope.scaling.factor"]


def with_another_yarn_scale(file):
    as_ollamas_ministral(file)
    file.keys["rope.scaling.mscale"] = 2.0


def as_ollamas_first_glm(file):
    as_ollamas_glm(file)
    for name in [name for name in file.tensors if "attn_k_b" in name]:
        keys, values = file.tensors.pop(name).swapaxes(1, 2), file.tensors.pop(name.replace("k_b", "v_b"))
        file.tensors[name.replace("k_b", "kv_b")] = np.concatenate([keys, values], axis=1).reshape(-1, keys.shape[2])


@pytest.mark.parametrize(
    ("case", "change", "matrix_type", "cause"),
    [
        ("gpt_oss", with_merged_experts_of_an_unknown_writer, "Q8_0", "gate and up merged"),
        ("gpt_oss", as_ollamas_older_gpt_oss, "F16", "gate and up merged"),
        ("ministral3", without_yarn, "F32", "lacks its YaRN"),
        ("ministral3", with_another_yarn_scale, "F32", "mscale to 2.0"),
        ("glm4_moe_lite", as_ollamas_first_glm, "Q8_0", "attn_kv_b is quantised whole"),
    ],
)
def test_a_file_that_cannot_run_is_refused_with_the_cause(case, change, matrix_type, cause, tmp_path):
    file = to_gguf(build(case))
    change(file)
    with pytest.raises(ModelError, match=cause):
        relume_logits(file.save(tmp_path / "model.gguf", matrix_type), TOKENS)
