"""What is particular to Qwen4: its table of n-grams, and the tensors of its streams and indexer."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from relume import LLMPipeline, ModelError, draft_model
from tests.support.loading import load, logit_bits
from tests.support.logits import DEVICE, distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import EOS_ID, VOCAB_SIZE

TOLERANCE = 0.02
TOKENS = np.random.default_rng(1).integers(3, VOCAB_SIZE, 48).tolist()
for place in (0, 7, 20, 21, 45):  # an end token hides those before it from an n-gram
    TOKENS[place] = EOS_ID
TABLE = "per_layer_token_embd.weight"


def qwen4(**config):
    return tiny_model("qwen4_moe_text", **config)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return transformers_logits(load_transformers(qwen4().save(tmp_path_factory.mktemp("qwen4"))), TOKENS)


def test_end_tokens_part_the_ngrams(expected, tmp_path):
    assert distance(relume_logits(qwen4().save(tmp_path), TOKENS), expected) < TOLERANCE
    other_end = qwen4(eos_token_id=[EOS_ID + 1, EOS_ID]).save(tmp_path / "other")
    assert distance(relume_logits(other_end, TOKENS), expected) > 10 * TOLERANCE


@pytest.mark.parametrize(
    "tensor",
    [
        "layers.0.attn_hyper_connection.block_inject_weight.weight",
        "layers.2.mlp_hyper_connection.hc_norm.weight",
        "hyper_connection_mixer.input_mix_weight_up.weight",
        "layers.1.self_attn.indexer.k_layernorm.weight",
        "layers.2.ple.norm_query.weight",
        "layers.2.ple.conv1d.weight",
        "layers.2.ple.ple_embedding.layer_multipliers",
        "layers.2.ple.ple_embedding.ngram_embedding.shard_1.weight",
    ],
)
def test_a_tensor_in_reverse_is_far_outside_the_tolerance(tensor, expected, tmp_path):
    model = qwen4()
    model.tensors["model." + tensor] = model.tensors["model." + tensor][..., ::-1]
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected) > 10 * TOLERANCE


@pytest.mark.parametrize("name", ["indexed_attention", "qwen_sparse_attention"])
def test_other_names_for_the_sparse_layer(name, expected, tmp_path):
    model = qwen4()
    model.config["layer_types"] = ["linear_attention", name, "linear_attention"]
    assert distance(relume_logits(model.save(tmp_path), TOKENS), expected) < TOLERANCE


def test_the_table_stays_out_of_the_model_cache(tmp_path):
    model = to_gguf(qwen4())
    small = load(model.save(tmp_path / "small.gguf"))
    model.tensors[TABLE] = np.pad(model.tensors[TABLE], [(0, 100_000), (0, 0)])
    path, cache = model.save(tmp_path / "large.gguf"), tmp_path / "cache"
    cold, warm = load(path, cache), load(path, cache)
    assert (warm.report.cache, warm.weight_bytes) == ("hit", small.weight_bytes)
    assert sum(file.stat().st_size for file in cache.rglob("*")) < model.tensors[TABLE].nbytes / 2
    assert logit_bits(small) == logit_bits(cold) == logit_bits(warm) == logit_bits(load(path.read_bytes()))


@pytest.mark.parametrize("stored_as", ["BF16", "Q8_0", "Q4_1"])
def test_a_quantised_table_gives_the_values_of_the_gguf_package(stored_as, tmp_path):
    model, kind = to_gguf(qwen4(heads_per_ngram=1)), gguf.GGMLQuantizationType[stored_as]
    quantised = model.save(tmp_path / "quantised.gguf", lambda name: stored_as if name == TABLE else "F32")
    model.tensors[TABLE] = gguf.dequantize(gguf.quantize(model.tensors[TABLE], kind), kind)
    assert distance(relume_logits(quantised, TOKENS), relume_logits(model.save(tmp_path / "f32.gguf"), TOKENS)) < 1e-3


def test_fp8_shards_may_share_a_scale(tmp_path):
    plain, small = qwen4().save(tmp_path / "plain"), qwen4().save(tmp_path / "fp8")
    tensors = {name: values.clone() for name, values in load_file(plain / "model.safetensors").items()}
    codes = {name: (values * 8).to(torch.float8_e4m3fn) for name, values in tensors.items() if ".shard_" in name}
    scale = {"model.layers.2.ple.ple_embedding.ngram_embedding.weight_scale": torch.tensor([1 / 8])}
    save_file(tensors | codes | scale, small / "model.safetensors")
    save_file(tensors | {name: values.float() / 8 for name, values in codes.items()}, plain / "model.safetensors")
    (small / "config.json").write_text(json.dumps(qwen4().config | {"quantization_config": {"quant_method": "fp8"}}))
    np.testing.assert_array_equal(relume_logits(small, TOKENS), relume_logits(plain, TOKENS))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ple.head_offsets": np.array([0, 53, 112, 200])}, "do not fit the 256 rows"),
        ({"ple.head_vocab_sizes": np.array([53, 59, 0, 67])}, "do not fit the 256 rows"),
        ({"ple.head_offsets": np.array([0, 53])}, "do not fit each other"),
        ({"ple.layers": [1]}, "layer 1, which is not recurrent"),
        ({"ple.layers": [0, 2]}, "one layer"),
        ({"ple.conv_kernel": 7}, "spans 19 tokens"),
        ({"attention.indexer.top_k": 18}, "a multiple of the 4 tokens"),
        ({"attention.compress_ratios": [4]}, "for each attention layer"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, message, tmp_path):
    model = to_gguf(qwen4())
    model.keys |= keys
    with pytest.raises(ModelError, match=message):
        load(model.save(tmp_path / "model.gguf"))


@pytest.mark.skipif(DEVICE != "CPU", reason="only the CPU is exact")
def test_as_its_own_draft_model_it_guesses_every_token(tmp_path):
    path = qwen4().save(tmp_path)
    settings = {"max_new_tokens": 30, "ignore_eos": True, "apply_chat_template": False}
    drafted = LLMPipeline(path, draft_model=draft_model(path)).generate(["Once"], num_assistant_tokens=4, **settings)
    assert drafted.texts == LLMPipeline(path).generate(["Once"], **settings).texts
    metrics = drafted.extended_perf_metrics
    assert metrics.get_num_accepted_tokens() == metrics.get_num_draft_tokens() > 0
