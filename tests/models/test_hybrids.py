"""What the tests of every family leave out for the hybrids and mixtures: wrappers, refusals and real shapes."""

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
from tests.support.logits import distance, load_transformers, relume_logits
from tests.support.tiny_models import CONFIGS
from tests.support.tiny_tokenizer import write_hf_tokenizer

GRANITE, NEMOTRON = "granitemoehybrid", "nemotron_h"


@pytest.mark.parametrize("text", ["lfm2", "lfm3"])
def test_the_text_model_inside_a_vision_model(text, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny = build(text)
    config = AutoConfig.for_model(text + "_vl", text_config=tiny.config, vision_config=tower, projector_hidden_size=32)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").requires_grad_(False)
    model.model.language_model.load_state_dict(load_transformers(tiny.save(tmp_path / "text")).model.state_dict())
    model.save_pretrained(tmp_path / "whole")
    write_hf_tokenizer(tmp_path / "whole")
    logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    assert distance(relume_logits(tmp_path / "whole", TOKENS), logits) < TOLERANCE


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
