"""What the tests of every family leave out for the hybrids and mixtures: spellings, refusals and real shapes."""

import re

import numpy as np
import pytest

from relume.backends.caches import KVGroup, StateGroup
from relume.cli.main import main
from relume.formats.checkpoint import Checkpoint
from relume.formats.tensors import StoredTensor, TensorType
from relume.models.families import plan_model
from relume.types.errors import ModelError
from tests.support import families
from tests.support.cases import TOKENS, TOLERANCE, build, expected
from tests.support.logits import distance, relume_logits
from tests.support.tiny_models import CONFIGS

GRANITE, NEMOTRON = "granitemoehybrid", "nemotron_h"


@pytest.mark.parametrize("limit", [float("inf"), 1e308])
def test_spellings_of_no_limit_on_the_step(limit, tmp_path):
    model = build(NEMOTRON)
    model.config["time_step_limit"] = [0.0, limit]
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected(NEMOTRON)) < TOLERANCE


def test_lfm3s_own_spelling_of_its_partial_rope(tmp_path):
    model = build("lfm3")
    ropes = model.config["rope_parameters"]
    model.config["rope_parameters"] = {kind: rope | {"rope_type": "default"} for kind, rope in ropes.items()}
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected("lfm3")) < TOLERANCE


@pytest.mark.parametrize(
    ("case", "keys", "cause"),
    [
        ("lfm2", {"conv_L_cache": 17}, "conv_L_cache to 17"),
        ("lfm2", {"conv_bias": True}, "lacks tensor 'model.layers.0.conv.in_proj.bias'"),
        ("lfm3", {"layer_types": ["conv"] * 3}, "one of conv, full_attention, sliding_attention for each layer"),
        (GRANITE, {"position_embedding_type": "alibi"}, "position_embedding_type to 'alibi'"),
        (GRANITE, {"mamba_n_groups": 3}, "a divisor of the 8 Mamba heads"),
        (GRANITE, {"mamba_n_heads": 7}, "parts the 128 inner columns"),
        (GRANITE, {"time_step_limit": [0, 0.1]}, "a lower limit and Infinity"),
        (NEMOTRON, {"n_group": 2}, "n_group to 2"),
        (NEMOTRON, {"mlp_hidden_act": "silu"}, "mlp_hidden_act to 'silu'"),
        (NEMOTRON, {"hybrid_override_pattern": "MEX"}, "hybrid_override_pattern"),
        (NEMOTRON, {"hybrid_override_pattern": "M--"}, "layer 2 is a feed-forward with no attention or Mamba layer"),
        (NEMOTRON, {"hybrid_override_pattern": "M-M*EM"}, "lacks tensor 'backbone.layers.1.mixer.up_proj.weight'"),
    ],
)
def test_what_cannot_run_is_refused_with_the_cause(case, keys, cause, tmp_path):
    model = build(case)
    model.config |= keys
    with pytest.raises(ModelError, match=re.escape(cause)):
        relume_logits(model.save(tmp_path), TOKENS)


@pytest.mark.parametrize(("case", "words"), [("lfm3", "convolution over 7"), ("nemotron-latent", "Mamba-2 of 6 heads")])
def test_info_names_the_mixers(case, words, tmp_path, capsys):
    main(["info", str(build(case).save(tmp_path))])
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("case", ["lfm2_moe", GRANITE, "nemotron-latent", "gemma4-mixture", "gpt_oss"])
def test_quantised_at_load(case, tmp_path):
    """Rounding may give a token other experts: so, the typical logit."""
    logits = relume_logits(build(case).save(tmp_path), TOKENS, quantize="q8_0")
    assert np.median(np.abs(logits - expected(case))) / expected(case).std() < 2 * TOLERANCE


def test_the_shape_of_nemotron_3_nano():
    sizes = {"hidden_size": 2688, "vocab_size": 131072, "num_attention_heads": 32, "head_dim": 128}
    sizes |= {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
    sizes |= {"n_routed_experts": 128, "num_experts_per_tok": 6}
    sizes |= {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712}
    sizes["hybrid_override_pattern"] = "MEMEM*" + "EMEMEM*" * 4 + "EMEMEMEM*" + "EMEMEMEME"
    config = CONFIGS[NEMOTRON] | sizes | {"model_type": NEMOTRON}
    tensors = {
        name: StoredTensor(name, TensorType.F32, shape, np.broadcast_to(np.uint8(0), 4 * np.prod(shape)))
        for name, shape in families.BY_MODEL_TYPE[NEMOTRON].shapes(config)
    }
    for name, tensor in tensors.items():
        if len(tensor.shape) != 2:  # these are read
            tensors[name] = StoredTensor(name, tensor.type, tensor.shape, tensor.data.copy())
    stack = plan_model(Checkpoint("safetensors", config, tensors)).config.stack
    assert stack.cache_groups == [StateGroup(23, (3 * 6144, 64 * 64 * 128)), KVGroup(6, 2, 128, 0)]
