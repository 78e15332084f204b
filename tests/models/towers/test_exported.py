"""Exported vision-language models. benchmarks/exported_vision.py checks real exports."""

import json

import numpy as np
import pytest

import relume
from relume.loading.vision import plan_preview
from relume.server.listing import find_places
from relume.sources.resolve import resolve
from relume.types.errors import ModelError
from tests.support.tiny_exported_vlms import export_vlm
from tests.support.tiny_exports import Compression
from tests.support.tiny_vlms import INNER, picture, tiny_vlm
from tests.support.vlm_reference import ask, embeddings, load_core, question

INT8 = Compression(8, symmetric=True)


def answer(model, *arguments, **properties):
    pipe = relume.VLMPipeline(model, *arguments, threads=1, **properties)
    return pipe.generate("What?", [picture()], max_new_tokens=5, ignore_eos=True).texts, pipe


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny-vl"
    export_vlm(tiny_vlm("qwen3_vl"), folder, INT8)
    return folder


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "llava", "gemma3"])
def test_an_export_is_the_model_that_it_was_made_from(family, tmp_path):
    """test_towers.py compares the latter with transformers."""
    original = export_vlm(tiny_vlm(family), tmp_path / "export", "f16").save(tmp_path / "original")
    chat = [question("What is this?", picture())]
    (prompt, ours), (expected_prompt, expected) = (
        ask(load_core(folder), chat, logprobs=1) for folder in (tmp_path / "export", original)
    )
    np.testing.assert_allclose(embeddings(prompt), embeddings(expected_prompt), atol=1e-3)
    np.testing.assert_allclose(
        ours.results()[0].generated_log_probs, expected.results()[0].generated_log_probs, atol=1e-2
    )


def test_a_towers_matrices_stay_quantised(export):
    matrices = plan_preview(resolve(export)).matrices
    assert {name for name, parts in matrices.items() if parts[0].type.name != "Q8_0"} == {"patches"}


@pytest.mark.parametrize(("family", "stored_as"), [("idefics3", Compression(8)), ("qwen2_5_vl", INT8)])
def test_so_does_a_feed_forward_whose_width_is_not_whole_blocks(family, stored_as, tmp_path):
    vlm, inner = tiny_vlm(family), 44
    for name, values in vlm.tower.items():
        if ".mlp." in name and "merger" not in name:
            vlm.tower[name] = values[tuple(slice(inner if size == INNER else None) for size in values.shape)].copy()
    original = export_vlm(vlm, tmp_path / "export", stored_as).save(tmp_path / "original")
    assert not plan_preview(resolve(tmp_path / "export")).matrices["layers.0.down"][0].type.is_float
    ours, expected = (
        embeddings(ask(load_core(folder, device="TORCH:CPU"), [question("Hm?", picture())], max_new_tokens=1)[0])
        for folder in (tmp_path / "export", original)
    )
    np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_a_start_from_the_cache_parses_no_graph(export, tmp_path, monkeypatch):
    first, _ = answer(export, cache_dir=tmp_path)
    monkeypatch.delattr("relume.formats.exported.graph.read_graph")
    assert answer(export, cache_dir=tmp_path)[0] == first


def test_it_is_found_in_a_folder_of_models(export):
    assert [place.name for place in find_places([str(export.parent)])] == ["tiny-vl"]


def test_by_hub_name(hub, tmp_path):
    export_vlm(tiny_vlm("llava"), tmp_path, INT8)  # whose positions are looked up by constants
    hub.push_folder("owner/vl-ov", tmp_path)
    assert answer("owner/vl-ov")[0] == answer(tmp_path)[0]


def test_what_cannot_be_read_is_refused_by_name(tmp_path):
    export_vlm(tiny_vlm("qwen2_vl"), tmp_path, INT8)
    merger, config = tmp_path / "openvino_vision_embeddings_merger_model.xml", tmp_path / "config.json"
    merger.write_text(merger.read_text().replace('type="Convert"', 'type="Tanh"', 1))
    with pytest.raises(ModelError, match=r"merger_model\.xml has a 'Tanh' node"):
        relume.VLMPipeline(tmp_path)
    merger.unlink()
    with pytest.raises(ModelError, match=r"lacks .*merger_model\.xml"):
        relume.VLMPipeline(tmp_path)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "lfm2_vl"}))
    with pytest.raises(ModelError, match="exports of the 'lfm2_vl' architecture"):
        relume.VLMPipeline(tmp_path)


def test_from_memory_with_nothing_written(export, tmp_path):
    models = {
        xml.stem.removeprefix("openvino_").removesuffix("_model"): (
            xml.read_text(),
            relume.Tensor(np.fromfile(xml.with_suffix(".bin"), np.uint8)),
        )
        for xml in export.glob("*.xml")
    }
    settings, cache, tokenizer = tmp_path / "settings", tmp_path / "cache", relume.Tokenizer(export)
    settings.mkdir()
    for name in ("config.json", "preprocessor_config.json"):
        (settings / name).write_bytes((export / name).read_bytes())
    caches = {"cache_dir": cache, "prompt_cache": "auto", "vision_encoder_properties": {"cache_dir": cache}}
    texts, pipe = answer(models, tokenizer, settings, "CPU", **caches)
    pipe.close()
    assert texts == answer(export)[0]
    assert not cache.exists()
    with pytest.raises(ModelError, match="config_dir_path"):
        relume.VLMPipeline(models, tokenizer, cache)
    del models["vision_embeddings_pos"]
    with pytest.raises(ModelError, match="needs 'vision_embeddings_pos'"):
        relume.VLMPipeline(models, tokenizer, settings)
