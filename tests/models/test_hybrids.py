"""What the tests of every family leave out for LFM, Granite 4 and Nemotron-H: traps, Ollama's files and real shapes."""

import re
from functools import cache

import numpy as np
import pytest

from relume.backends.caches import KVGroup, StateGroup
from relume.cli.main import main
from relume.formats.checkpoint import Checkpoint
from relume.formats.tensors import StoredTensor, TensorType
from relume.models.families import plan_model
from relume.types.errors import ModelError
from tests.support import families
from tests.support.logits import distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import CONFIGS, tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE, write_hf_tokenizer

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()
TOLERANCE = 0.02
GRANITE, NEMOTRON = "granitemoehybrid", "nemotron_h"


def build(case):
    model_type, config = (families.merged("VARIANTS") | families.merged("HF_ONLY")).get(case, (case, {}))
    return tiny_model(model_type, **config)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    @cache
    def of(case):
        return transformers_logits(load_transformers(build(case).save(tmp_path_factory.mktemp("reference"))), TOKENS)

    return of


def gates_swapped(rows):
    before, after, values = np.split(rows, 3)
    return np.concatenate([after, before, values])


def writes_and_reads_swapped(rows):
    """Of the tiny Granite's convolution."""
    return np.concatenate([rows[:-32], rows[-16:], rows[-32:-16]])


@pytest.mark.parametrize(
    ("case", "tensor", "mistake"),
    [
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
def test_a_misread_tensor_is_far_outside_the_tolerance(case, tensor, mistake, expected, tmp_path):
    model = build(case)
    (name,) = (name for name in model.tensors if name.endswith(".layers." + tensor) and not name.startswith("mtp."))
    model.tensors[name] = mistake(model.tensors[name])
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected(case)) > 10 * TOLERANCE


def rename(file, old, new):
    file.tensors = {name.replace(old, new): values for name, values in file.tensors.items()}


def add_unused(file, *names):
    file.tensors |= {name + ".weight": np.ones((4, 4)) for name in names}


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


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("lfm2", as_ollamas_lfm2),
        ("nemotron-latent", as_ollamas_super),
        (NEMOTRON, as_ollamas_omni),
        (NEMOTRON, with_a_drafting_block),
        (NEMOTRON, with_a_rope_wider_than_a_head),
    ],
)
def test_other_writers_files(case, change, expected, tmp_path):
    file = to_gguf(build(case))
    change(file)
    assert distance(relume_logits(file.save(tmp_path / "model.gguf"), TOKENS), expected(case)) < TOLERANCE


def test_a_wrong_count_of_drafting_blocks_drops_no_layer_silently(tmp_path):
    file = to_gguf(build(NEMOTRON))
    file.keys["nextn_predict_layers"] = 1
    with pytest.raises(ModelError, match=r"'blk\.5\..* no use for"):
        relume_logits(file.save(tmp_path / "model.gguf"), TOKENS)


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


@pytest.mark.parametrize("case", ["lfm2_moe", GRANITE, "nemotron-latent"])
def test_quantised_at_load(case, expected, tmp_path):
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
