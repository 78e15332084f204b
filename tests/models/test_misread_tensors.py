"""Each of these tensors counts in the tiny models' logits, so the tests of the families would show a misreading."""

import numpy as np
import pytest

from tests.support.cases import TOKENS, TOLERANCE, build, expected
from tests.support.logits import distance, relume_logits

GEMMA, GLM, GRANITE, NEMOTRON = "gemma4_text", "glm4_moe_lite", "granitemoehybrid", "nemotron_h"


def gates_swapped(rows):
    before, after, values = np.split(rows, 3)
    return np.concatenate([after, before, values])


def pairs_interleaved(rows):
    """As a GGUF has the tiny Ministral's."""
    return rows.reshape(-1, 2, 16, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def writes_and_reads_swapped(rows):
    """Of the tiny Granite's convolution."""
    return np.concatenate([rows[:-32], rows[-16:], rows[-32:-16]])


@pytest.mark.parametrize(
    ("case", "tensor", "mistake"),
    [
        (GEMMA, "1.layer_scalar", np.ones_like),
        (GEMMA, "embed_tokens_per_layer.weight", lambda rows: np.roll(rows, 32, axis=1)),
        (GEMMA, "per_layer_model_projection.weight", np.zeros_like),
        (GEMMA, "per_layer_projection_norm.weight", lambda weight: weight + 1),
        (GEMMA, "5.per_layer_input_gate.weight", np.negative),
        (GEMMA, "3.self_attn.v_proj.weight", np.flipud),
        ("gemma4-mixture", "0.router.scale", np.ones_like),
        ("gemma4-mixture", "0.router.per_expert_scale", np.ones_like),
        ("gemma4-mixture", "0.pre_feedforward_layernorm_2.weight", np.ones_like),
        ("gemma4-mixture", "0.experts.gate_up_proj", lambda rows: np.roll(rows, 32, axis=1)),
        ("gpt_oss", "0.self_attn.sinks", lambda sinks: sinks - 100),
        ("gpt_oss", "1.self_attn.sinks", np.flipud),
        ("gpt_oss", "0.mlp.router.bias", np.zeros_like),
        ("gpt_oss", "0.mlp.experts.gate_up_proj_bias", lambda biases: biases - np.resize([0, 1], biases.shape)),
        ("gpt_oss", "0.mlp.experts.down_proj_bias", np.flipud),
        ("ministral3", "0.self_attn.k_proj.weight", pairs_interleaved),
        ("ministral3", "1.post_attention_layernorm.weight", np.ones_like),
        (GLM, "0.self_attn.q_a_layernorm.weight", np.ones_like),
        (GLM, "0.self_attn.kv_a_layernorm.weight", np.ones_like),
        (GLM, "0.self_attn.kv_b_proj.weight", lambda rows: np.roll(rows, 16, axis=0)),
        (GLM, "1.mlp.gate.e_score_correction_bias", np.zeros_like),
        ("lfm2", "0.conv.conv.weight", lambda taps: taps[..., ::-1]),
        ("lfm2", "0.conv.in_proj.weight", gates_swapped),
        ("lfm2-biases", "0.conv.conv.bias", np.zeros_like),
        ("lfm2_moe", "1.feed_forward.expert_bias", np.zeros_like),
        ("lfm3", "1.self_attn.gate_proj.weight", np.flipud),
        ("lfm3", "0.post_operator_norm.weight", np.ones_like),
        (GRANITE, "0.mamba.A_log", np.exp),
        (GRANITE, "0.mamba.D", np.ones_like),
        (GRANITE, "0.mamba.dt_bias", np.zeros_like),
        (GRANITE, "0.mamba.conv1d.bias", np.zeros_like),
        (GRANITE, "0.mamba.conv1d.weight", writes_and_reads_swapped),
        (GRANITE, "0.shared_mlp.output_linear.weight", lambda rows: rows / 2),
        (NEMOTRON, "0.mixer.norm.weight", lambda weight: np.tile(weight[:32], 3)),
        (NEMOTRON, "1.mixer.gate.e_score_correction_bias", np.zeros_like),
        ("nemotron-dense", "1.mixer.up_proj.weight", np.negative),
        ("nemotron-options", "4.mixer.fc1_latent_proj.bias", np.zeros_like),
    ],
)
def test_a_misread_tensor_is_far_outside_the_tolerance(case, tensor, mistake, tmp_path):
    model = build(case)
    (name,) = (name for name in model.tensors if name.endswith("." + tensor) and not name.startswith("mtp."))
    model.tensors[name] = mistake(model.tensors[name])
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected(case)) > 10 * TOLERANCE
