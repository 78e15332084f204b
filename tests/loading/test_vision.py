"""Finding and loading a tower. The tiny LLaVA GGUF, like the published ones, has no token for pictures."""

import shutil
import subprocess
import sys

import gguf
import pytest

import relume
from relume import ConfigError, ModelError, VLMPipeline
from relume.formats.tensors import TensorType
from relume.runtime.properties import read_properties
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm


@pytest.fixture
def files(tmp_path):
    return tiny_vlm("llava").save_gguf(tmp_path / "llava")


def score(pipe):
    return pipe.generate("Hm?", images=[picture()], max_new_tokens=4, ignore_eos=True, logprobs=1).scores


def test_files_memory_and_a_folder_give_the_same_model(files, tmp_path):
    model, mmproj = files
    tiny_vlm("idefics3").save_gguf(tmp_path / "other")[1].rename(model.with_name("mmproj-misfit.gguf"))
    model.with_name("mmproj-damaged.gguf").write_bytes(b"GGUF")
    expected = score(VLMPipeline(model, mmproj=mmproj))
    assert score(VLMPipeline(model)) == score(VLMPipeline(model.parent)) == expected
    config = relume.GenerationConfig(max_new_tokens=3)
    in_memory = VLMPipeline(
        model.read_bytes(), relume.Tokenizer(model), "CPU", mmproj=mmproj.read_bytes(), generation_config=config
    )
    assert (score(in_memory), in_memory.get_generation_config().max_new_tokens) == (expected, 3)
    folder = tiny_vlm("llava").save(tmp_path / "folder")
    (folder / "chat_template.jinja").unlink()  # leaves the GGUF's template
    assert score(VLMPipeline(folder)) == pytest.approx(expected, abs=0.01)


def test_an_mmproj_is_fetched_with_a_hub_gguf(files, tmp_path, monkeypatch):
    root = tmp_path / "hub" / "models--owner--name"
    (snapshot := root / "snapshots" / "1" / "Q8_0").mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("1")
    shutil.copy(files[0], snapshot / "name-Q8_0.gguf")
    shutil.copy(files[1], snapshot.parent / "mmproj-name-f16.gguf")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    assert score(VLMPipeline("owner/name:Q8_0")) == score(VLMPipeline(files[0]))


def test_no_tower_a_wrong_one_or_several(files, tmp_path):
    model, mmproj = files
    narrow = tiny_model(hidden_size=32).save_gguf(tmp_path / "narrow.gguf")
    qwen = tiny_vlm("qwen2_vl")
    qwen_tower, qwen_tokenizer = qwen.save_gguf(tmp_path / "qwen")[1], relume.Tokenizer(qwen.save(tmp_path / "hf"))
    shutil.copy(mmproj, mmproj.with_name("MMPROJ-2.gguf"))
    for arguments, given, message in [
        ([model], None, "Several mmproj files fit"),
        ([narrow], None, "no vision tower.*mmproj="),
        ([model.read_bytes()], None, "no vision tower"),
        ([narrow], mmproj, "64 values, and the model takes 32"),
        ([model], qwen_tower, "has no <.vision_start.> token"),
        ([model, qwen_tokenizer], qwen_tower, "different ways"),
        ([model], model, "not one"),
        ([model], tmp_path / "absent.gguf", "does not exist"),
        ([mmproj], None, "This is an mmproj"),
    ]:
        with pytest.raises(ModelError, match=message):
            VLMPipeline(*arguments, mmproj=given)


def test_a_damaged_mmproj_beside_the_model_is_named(files, caplog):
    model, mmproj = files
    mmproj.write_bytes(mmproj.read_bytes()[:5000])
    with pytest.raises(ModelError, match="no vision tower"):
        VLMPipeline(model)
    assert "mmproj.gguf cannot be the tower" in caplog.text


def test_a_very_large_tile_is_warned_of(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("relume.engine.tile_encoder.LARGE_TILE", 20)
    folder = tiny_vlm("qwen2_vl").save(tmp_path)
    score(VLMPipeline(folder, max_image_tokens=20))
    assert "max_image_tokens" not in caplog.text
    score(VLMPipeline(folder))
    assert "takes 24 tokens" in caplog.text


def test_the_tower_goes_through_the_model_cache(files, tmp_path):
    def load(**properties):
        pipe = VLMPipeline(files[0], cache_dir=tmp_path / "cache", **properties)
        return pipe.get_metrics().load_report.cache, score(pipe)

    expected = score(VLMPipeline(files[0]))
    assert [load(), load()] == [("miss", expected), ("hit", expected)]
    state, changed = load(mmproj=tiny_vlm("llava", seed=1).save_gguf(tmp_path / "other")[1])
    assert (state, changed != expected) == ("miss", True)
    narrow = tiny_model(hidden_size=32).save_gguf(tmp_path / "narrow.gguf")
    with pytest.raises(ModelError, match="does not fit"):
        VLMPipeline(narrow, mmproj=files[1], cache_dir=tmp_path / "cache")


def test_quantize_reaches_the_tower_of_a_quantised_model(tmp_path):
    model, _ = tiny_vlm("llava").save_gguf(tmp_path, "Q8_0")

    def types(**properties):
        weights = VLMPipeline(model, **properties)._core.engine.tile_encoder.tower._weights
        return [weights[name].runs[0].type for name in ("layers.0.qkv", "patches")]

    assert types() == [TensorType.F32] * 2
    assert (
        types(quantize="q8_0") == types(quantize="q4_k") == types(quantize="q4_0") == [TensorType.Q8_0, TensorType.F32]
    )
    assert types(vision_encoder_properties={"quantize": "q4_0"}) == [TensorType.Q4_0, TensorType.F32]
    assert types(vision_encoder_properties={"quantize": "q4_k"}) == [TensorType.Q5_0, TensorType.F32]
    with pytest.raises(ConfigError, match="already quantised"):
        relume.LLMPipeline(model, quantize="q8_0")


def test_properties_for_each_device_and_part():
    given = {"threads": 4, "DEVICE_PROPERTIES": {"cpu": {"INFERENCE_NUM_THREADS": 2}, "CUDA": {"quantize": "q4_0"}}}
    properties = read_properties(["device"], ["CUDA"], given | {"vision_encoder_properties": {"device": "CPU"}})
    parts = [(part.device, part.threads, part.quantize) for part in (properties.load, properties.tower.load)]
    assert parts == [("CUDA", 4, "q4_0"), ("CPU", 2, None)]


@pytest.mark.parametrize(("device", "precision"), [("CUDA", None), ("cpu", "f32")])
def test_a_tower_inherits_no_type_that_its_device_would_refuse(device, precision):
    given = {"kv_cache_type": "u8", "precision": "f32", "vision_encoder_properties": {"device": device}}
    properties = read_properties([], [], given)
    assert (properties.load.kv_cache_type, properties.load.precision) == ("u8", "f32")
    assert (properties.tower.load.kv_cache_type, properties.tower.load.precision) == ("f16", precision)


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"DEVICE_PROPERTIES": {"NPU": {"threads": 1}}}, "nothing runs"),
        ({"DEVICE_PROPERTIES": {"CPU": {"thread": 1}}}, "threads"),
        ({"vision_encoder_properties": {"device": "TPU"}}, "unknown device"),
        ({"vision_encoder_properties": "CPU"}, "must be a dict"),
        ({"max_image_tokens": 0}, "above 0"),
        ({"max_image_tokens": 63}, "needs 64"),
        ({"mm_proj": "x"}, "mmproj"),
    ],
)
def test_bad_properties(files, properties, message):
    with pytest.raises(ConfigError, match=message):
        VLMPipeline(files[0], **properties)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "llava", "gemma3"])
@pytest.mark.parametrize(("decoder", "tower"), [("CPU", "TORCH:CPU"), ("TORCH:CPU", "CPU")])
def test_the_tower_on_another_device(family, decoder, tower, tmp_path):
    folder = tiny_vlm(family).save(tmp_path)
    apart = VLMPipeline(folder, decoder, vision_encoder_properties={"device": tower}, threads=1)
    assert score(apart) == pytest.approx(score(VLMPipeline(folder, threads=1)), abs=0.03)


def test_text_alone_loads_neither_the_tower_nor_pillow(files):
    code = (
        f"import relume, sys; relume.ContinuousBatchingPipeline({str(files[0])!r}).generate('Hm?', max_new_tokens=2)\n"
        "assert not {'PIL', 'relume.loading.vision', 'relume.models.towers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_of_one_tower_in_several_types_one_is_taken(files, tmp_path):
    model, mmproj = files
    expected = score(VLMPipeline(model))
    for kind in ("F16", "BF16"):
        shutil.copy(mmproj, mmproj.with_name(f"mmproj-{kind}.gguf"))
    assert score(VLMPipeline(model)) == expected
    tiny_vlm("llava", seed=1).save_gguf(tmp_path / "other")[1].rename(mmproj)
    with pytest.raises(ModelError, match="not one tower in several types"):
        VLMPipeline(model)


def test_models_that_share_a_folder_keep_their_own_towers(files, tmp_path, caplog):
    (folder := tmp_path / "both").mkdir()
    expected = {}
    for name, (model, mmproj) in {"base": files, "tuned": tiny_vlm("llava", 1).save_gguf(tmp_path / "other")}.items():
        expected[name] = score(VLMPipeline(model))
        model.rename(folder / f"{name}-Q8_0.gguf")
        mmproj.rename(folder / f"mmproj-{name}-f16.gguf")
    assert {name: score(VLMPipeline(folder / f"{name}-Q8_0.gguf")) for name in expected} == expected
    (folder / "mmproj-base-f16.gguf").unlink()
    with pytest.raises(ModelError, match="no vision tower"):
        VLMPipeline(folder / "base-Q8_0.gguf")
    assert "named after another model" in caplog.text


def test_a_tower_with_a_bare_name_is_known_by_its_title(tmp_path, monkeypatch):
    def save(name, seed):
        def titled(writer):
            writer.add_name(name)
            add_architecture(writer)

        monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", titled)
        return tiny_vlm("llava", seed).save_gguf(tmp_path)[0].rename(tmp_path / f"{name}.gguf")

    add_architecture = gguf.GGUFWriter.add_architecture
    base, tuned = save("base", 0), save("tuned", 1)  # the second overwrites mmproj.gguf
    assert score(VLMPipeline(tuned)) == score(VLMPipeline(tuned, mmproj=tmp_path / "mmproj.gguf"))
    with pytest.raises(ModelError, match="no vision tower"):
        VLMPipeline(base)
