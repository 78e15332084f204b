"""Exported text models. benchmarks/exports.py checks real exports of each family."""

from contextlib import nullcontext

import numpy as np
import pytest

import relume
from relume.loading.vetting import plan_decoder
from relume.server.listing import find_places
from relume.sources.resolve import resolve
from relume.types.errors import ModelError
from tests.support.adapters import random_modules, save_peft
from tests.support.logits import IN_FLOAT32, distance, load_transformers, relume_logits, transformers_logits
from tests.support.logits_of_openvino import openvino_logits
from tests.support.tiny_exports import INT8, Compression, export_llama
from tests.support.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(5, 380, 24).tolist()
WIDE = {"hidden_size": 128, "intermediate_size": 256}
EXACT, ROUNDED = 0.01, 0.25  # the second where activations are int8; a misread tensor gives over 1


def mixed(module):
    if "proj" not in module or "v_proj" in module:
        return INT8
    return Compression(4, 128 if "mlp" in module else 64)


CASES = {
    "f32": lambda: export_llama(tiny_model()),
    "f16, tied, with biases": lambda: export_llama(tiny_model("qwen2"), "f16"),
    "bf16, in a wrapper": lambda: export_llama(tiny_model("qwen3"), "bf16", wrapper="model."),
    "int8": lambda: export_llama(tiny_model(**WIDE, tie_word_embeddings=True), INT8),
    "int4 and int8": lambda: export_llama(tiny_model(**WIDE), mixed),
    "int4 experts": lambda: export_llama(tiny_model("qwen3_moe", num_experts_per_tok=6), Compression(4, 32)),
    "symmetric int4 with AWQ": lambda: export_llama(tiny_model(), Compression(4, 32, symmetric=True), awq=True),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """An export's folder, and what transformers makes of its weights."""
    export, folder = CASES[request.param](), tmp_path_factory.mktemp("export")
    expected = transformers_logits(load_transformers(export.original.save(folder / "original")), TOKENS)
    return export.save(folder / "export"), expected, "int" in request.param


def test_logits_are_those_of_the_exports_weights(case):
    folder, expected, quantised = case
    assert distance(relume_logits(folder, TOKENS, device="TORCH:CPU"), expected) < EXACT
    native = relume_logits(folder, TOKENS, **IN_FLOAT32)
    assert distance(native, expected) < (ROUNDED if quantised else EXACT)


@pytest.mark.peer
def test_openvino_reads_the_tests_exports_alike(case):
    folder, expected, _ = case
    assert distance(openvino_logits(folder, TOKENS), expected) < EXACT


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    model = tiny_model(**WIDE, tie_word_embeddings=True)
    return export_llama(model, mixed, awq=True).save(tmp_path_factory.mktemp("models") / "tiny-int4")


def test_weights_stay_quantised_and_tied(export):
    matrices = plan_decoder(resolve(export))[1].matrices
    assert {part.type.name for parts in matrices.values() for part in parts} == {"Q4_Z64", "Q4_Z128", "Q8_Z64"}
    assert "output" not in matrices


def test_a_start_from_the_cache_parses_no_graph(export, tmp_path, monkeypatch):
    first = relume.LLMPipeline(export, "CPU", cache_dir=tmp_path).generate("Hi", max_new_tokens=8)
    monkeypatch.delattr("relume.formats.exported.graph.read_graph")
    assert relume.LLMPipeline(export, "CPU", cache_dir=tmp_path).generate("Hi", max_new_tokens=8) == first


def test_an_export_is_found_in_a_folder_of_models(export):
    assert [place.name for place in find_places([str(export.parent)])] == ["tiny-int4"]


def test_a_family_whose_exports_are_unchecked_is_refused(tmp_path):
    export = export_llama(tiny_model())
    export.original.config["model_type"] = "glm4_moe_lite"
    with pytest.raises(ModelError, match="OpenVINO exports of the 'glm4_moe_lite' architecture"):
        relume.LLMPipeline(export.save(tmp_path), "CPU")


def test_a_weight_that_the_family_has_no_use_for_is_refused(tmp_path):
    export = export_llama(tiny_model("qwen3"))
    export.original.config["model_type"] = "llama"
    with pytest.raises(ModelError, match=r"q_norm\.weight.*no use for"):
        relume.LLMPipeline(export.save(tmp_path), "CPU")


def test_groups_that_fit_no_type_become_floats_with_a_warning(tmp_path, caplog):
    relume.LLMPipeline(export_llama(tiny_model(), Compression(4, 8)).save(tmp_path / "odd"), "CPU")
    assert "10 matrices of odd become F32" in caplog.text


@pytest.mark.parametrize("awq", [False, True])
def test_adapters_of_what_awq_has_rescaled_are_refused(tmp_path, awq):
    model = tiny_model()
    folder = export_llama(model, awq=awq).save(tmp_path / "export")

    def generate(module):
        adapter = relume.Adapter(save_peft(tmp_path / module, random_modules(model, ending=module + "_proj.weight")))
        relume.LLMPipeline(folder, "CPU", adapters=relume.AdapterConfig(adapter)).generate("Hi", max_new_tokens=1)

    generate("q")
    with pytest.raises(ModelError, match=r"up_proj.*AWQ has rescaled") if awq else nullcontext():
        generate("up")


def test_awq_inside_stacked_experts_is_refused(tmp_path):
    with pytest.raises(ModelError, match="without --awq"):
        relume.LLMPipeline(export_llama(tiny_model("qwen3_moe"), awq=True).save(tmp_path), "CPU")


def test_from_the_hub_only_what_is_needed_is_downloaded(hub, export):
    hub.push_folder("owner/model-ov", export)
    hub.push("owner/model-ov", {"openvino_tokenizer.xml": b"<net/>", "openvino_tokenizer.bin": b"0"})
    expected = relume.LLMPipeline(export, "CPU").generate("Hi", max_new_tokens=8)
    assert relume.LLMPipeline("owner/model-ov", "CPU").generate("Hi", max_new_tokens=8) == expected
    assert [name for name in hub.downloads if "openvino" in name] == ["openvino_model.xml", "openvino_model.bin"]


def test_a_hub_export_is_refused_before_its_weights_are_downloaded(hub, export):
    hub.push_folder("owner/model-ov", export)
    graph = (export / "openvino_model.xml").read_bytes()
    hub.push("owner/model-ov", {"openvino_model.xml": graph.replace(b'"u4"', b'"nf4"')})
    with pytest.raises(ModelError, match="'nf4'"):
        relume.LLMPipeline("owner/model-ov", "CPU")
    assert "openvino_model.bin" not in hub.downloads
