import gguf
import numpy as np
import pytest

from relume.loading import pieces
from relume.types.errors import ConfigError, ModelError
from tests.support.loading import entry_folders, load, logit_bits, plain_weights, warnings_in
from tests.support.logits import relume_logits
from tests.support.tiny_models import tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


def types_of(weights, name):
    return [run.type.name for run in weights[name]]


def values_of(runs):
    rows = [gguf.dequantize(run.data.reshape(run.rows, -1), gguf.GGMLQuantizationType[run.type.name]) for run in runs]
    return np.vstack(rows)


@pytest.mark.parametrize("stored_as", ["F32", "F16", "BF16"])
def test_each_matrix_gets_its_type_and_keeps_its_values(tmp_path, caplog, stored_as):
    model = tiny_model("qwen3_moe", **WIDE, moe_intermediate_size=256).save_gguf(tmp_path / "model.gguf", stored_as)
    weights, floats = plain_weights(model, quantize="q4_k"), plain_weights(model)
    for name, types in {
        "embedding": ["Q4_K"],
        "output": ["Q6_K"],
        "layers.1.qkv": ["Q4_K", "Q5_K"],
        "layers.1.attention_output": ["Q4_K"],
        "layers.1.experts.down": ["Q5_K"],
        "layers.1.router": ["F32"],
    }.items():
        assert types_of(weights, name) == types
        expected = values_of(floats[name])
        assert np.linalg.norm(values_of(weights[name]) - expected) < 0.075 * np.linalg.norm(expected)
    assert weights["layers.1.qkv"][1].rows == 2 * 64
    assert not warnings_in(caplog)


def test_an_embedding_that_gives_the_logits_gets_six_bits(tmp_path):
    weights = plain_weights(tiny_model("llama", **WIDE, tie_word_embeddings=True).save(tmp_path), quantize="q4_k")
    assert types_of(weights, "embedding") == ["Q6_K"] and "output" not in weights


@pytest.mark.parametrize(
    ("family", "config", "matrix", "expected"),
    [
        ("glm4_moe_lite", {"kv_lora_rank": 256}, "layers.0.head_values", "Q5_K"),
        ("glm4_moe_lite", {"kv_lora_rank": 32}, "layers.0.head_values", "Q8_0"),
        ("gemma4_text", {"hidden_size_per_layer_input": 256}, "layer_embedding", "Q6_K"),
    ],
)
def test_the_matrices_that_only_one_family_has(tmp_path, family, config, matrix, expected):
    weights = plain_weights(tiny_model(family, **config).save(tmp_path), quantize="q4_k")
    assert types_of(weights, matrix) == [expected]


def test_rows_that_are_no_multiple_of_256_get_other_types_with_a_warning(tmp_path, caplog):
    weights = plain_weights(tiny_model("llama", intermediate_size=256).save(tmp_path), quantize="q4_k")
    names = "embedding", "layers.0.qkv", "layers.0.gate_up", "layers.0.down", "output"
    assert [types_of(weights, name) for name in names] == [["Q5_0"], ["Q5_0", "Q8_0"], ["Q5_0"], ["Q5_K"], ["Q8_0"]]
    [warning] = warnings_in(caplog)
    assert warning.startswith("8 of the 10 matrices") and "no multiple of 256" in warning


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "qwen3_moe", "qwen3_5_text", "nemotron_h", "gemma4_text", "glm4_moe_lite"]
)
def test_the_logits_are_closer_than_those_of_q4_0(tmp_path, family):
    model, tokens = tiny_model(family, hidden_size=256).save(tmp_path), list(range(3, 67))
    floats, q4_k, q4_0 = (relume_logits(model, tokens, quantize=each) for each in (None, "q4_k", "q4_0"))
    assert 0 < np.median(np.abs(q4_k - floats)) < np.median(np.abs(q4_0 - floats))


def test_logits_do_not_depend_on_pieces_threads_or_the_cache(tmp_path, monkeypatch, capfd):
    model = tiny_model("llama", **WIDE, vocab_size=1001).save(tmp_path / "model", np.float16)
    expected = logit_bits(load(model, quantize="q4_k"))
    monkeypatch.setattr(pieces, "PIECE_BYTES", 1)
    cold, warm = (load(model, tmp_path / "cache", quantize="Q4_K", threads=3) for _ in range(2))
    assert warm.report.cache == "hit" and logit_bits(cold) == logit_bits(warm) == expected
    assert capfd.readouterr() == ("", "")


def test_progress_is_shown_when_asked_for(tiny_llama, capfd):
    load(tiny_llama, quantize="q4_k", progress=True)
    assert "Quantising" in capfd.readouterr().err


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38, -500_001])
def test_a_weight_that_no_block_holds_is_refused_and_nothing_is_cached(tmp_path, value):
    model = tiny_model("llama", **WIDE)
    model.tensors["model.layers.1.mlp.down_proj.weight"][200, 7] = value
    with pytest.raises(ModelError, match=r"layers\.1\.down has a weight of"):
        load(model.save(tmp_path / "model"), tmp_path / "cache", quantize="q4_k")
    assert not entry_folders(tmp_path / "cache")


def test_a_quantised_model_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"already quantised .* quantize=q4_k"):
        load(tiny_model("llama").save_gguf(tmp_path / "model.gguf", "Q8_0"), quantize="q4_k")
