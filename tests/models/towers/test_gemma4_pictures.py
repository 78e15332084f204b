"""What the tests of every tower leave out for Gemma 4: its budgets, bounds and audio weights, and Ollama's files."""

import numpy as np
import pytest
from PIL import Image

import relume
from relume.cli.main import main
from tests.support.logits import distance
from tests.support.tiny_gemma4_tower import mmproj_tensors
from tests.support.tiny_vlms import GEMMA4S, HEADS, LAYERS, PATCH, WIDTH, picture, tiny_vlm
from tests.support.vlm_reference import Reference, ask, embeddings, load_core, question

CHAT = [question("Hm?", picture())]
AUDIO = {"a.blk.0.attn_q.weight": np.ones((32, 32), np.float32), "mm.a.fc.bias": np.ones(32, np.float32)}


def encoded(path, **properties):
    return embeddings(ask(load_core(path, **properties), CHAT)[0])


@pytest.mark.parametrize(("most", "budget"), [(None, 280), (70, 70), (279, 140), (560, 560), (5000, 1120)])
def test_pictures_of_any_shape_fill_the_budget_as_in_transformers(most, budget, tmp_path):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    del (vlm := tiny_vlm("gemma4_26b")).images["max_soft_tokens"]
    tower = load_core(vlm.save(tmp_path)).tower.prompter().tower
    sizes = [(1, 1), (5000, 1), (3, 4000), (280, 1), (281, 1), (7, 10), (4032, 3024)]
    for width, height in sizes + np.random.default_rng(0).integers(1, 3000, (500, 2)).tolist():
        expected = get_aspect_ratio_preserving_size(height, width, PATCH, 9 * budget, 3)[::-1]
        assert tower.tiling((width, height), most).scalings == [expected]


def test_less_than_the_smallest_budget_is_refused(tmp_path):
    with pytest.raises(relume.ConfigError, match="needs 70"):
        relume.VLMPipeline(tiny_vlm("gemma4").save(tmp_path), max_image_tokens=69)


@pytest.mark.parametrize(("family", "mutual"), [("gemma4", False), ("gemma4_26b", True), ("gemma4_unified", True)])
def test_only_a_decoder_that_looks_ahead_needs_a_picture_whole(family, mutual, tmp_path):
    vlm = tiny_vlm(family)
    for path in (vlm.save(tmp_path / "folder"), vlm.save_gguf(tmp_path)[0]):
        assert load_core(path).tower.prompter().tower.mutual == mutual


@pytest.mark.parametrize(
    ("family", "images", "vision"),
    [
        ("gemma4", {"do_normalize": True, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.9, 0.8, 0.7]}, {}),
        ("gemma4", {"resample": 2}, {"use_clipped_linears": False, "hidden_activation": "silu"}),
        ("gemma4_26b", {"image_mean": [0.5] * 3}, {"rope_parameters": {"rope_type": "axial", "rope_theta": 9.0}}),
    ],
)
def test_options_are_read_as_in_transformers(family, images, vision, tmp_path):
    vlm = tiny_vlm(family)
    vlm.images |= images
    vlm.config["vision_config"] |= vision
    reference = Reference(vlm.save(tmp_path))
    assert distance(encoded(tmp_path), reference.embeddings(reference.inputs(CHAT))) < 0.005


def test_infinite_bounds_and_the_model_cache_change_nothing(tmp_path):
    vlm = tiny_vlm("gemma4")
    vlm.tower |= {name: values * np.inf for name, values in vlm.tower.items() if name.endswith("put_min")}
    cached = [encoded(vlm.save(tmp_path / "a"), cache_dir=tmp_path / "cache") for _ in range(2)]
    vlm.tower |= {name: np.array(-1e30) for name in vlm.tower if name.endswith("put_min")}
    expected = encoded(vlm.save(tmp_path / "b"))
    assert all(np.array_equal(each, expected) for each in cached)


@pytest.mark.parametrize("family", ["gemma4", "gemma4_26b"])
def test_ollamas_single_file_is_the_same_model(family, tmp_path, caplog):
    file = (vlm := tiny_vlm(family)).decoder_as_gguf()
    vision = {"block_count": LAYERS, "embedding_length": WIDTH, "attention.head_count": HEADS, "patch_size": PATCH}
    vision |= {"projector.scale_factor": 3, "attention.layer_norm_epsilon": 1e-6}
    file.keys |= {f"vision.{key}": value for key, value in vision.items()}
    tower = {name.replace("v.std_", "model.vision_tower.std_"): each for name, each in mmproj_tensors(vlm.tower, PATCH)}
    file.tensors |= tower | AUDIO | ({"v.clamp_data": np.zeros(116)} if family == "gemma4" else {})
    ours = encoded(file.save(tmp_path / "model.gguf"), max_image_tokens=70)
    assert distance(ours, encoded(vlm.save(tmp_path / "folder"))) < 0.005
    assert caplog.text.count("audio") == 1


@pytest.mark.parametrize("family", GEMMA4S[::2])
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_audio_weights_are_left_unused_with_one_notice(family, kind, tmp_path, caplog, capsys):
    vlm = tiny_vlm(family)
    if kind == "gguf":
        path = vlm.save_gguf(tmp_path, more_tensors=AUDIO)[0]
    else:
        vlm.tower |= {f"model.{name}.weight": np.ones(3) for name in ("audio_tower.layers.0", "embed_audio.projection")}
        path = vlm.save(tmp_path)
        assert main(["info", str(path)]) == 0
        assert "Audio:        its weights are left unused" in capsys.readouterr().out
    pipe = relume.VLMPipeline(path, threads=1, max_image_tokens=70)
    for seed in range(2):
        pipe.generate("Hm?", images=[Image.fromarray(picture(seed=seed))], max_new_tokens=1)
    assert caplog.text.count("weights for audio") == 1


def test_a_model_without_its_vision_config_has_no_tower(tmp_path):
    vlm = tiny_vlm("gemma4")
    vlm.config["vision_config"], vlm.tower = None, {}
    with pytest.raises(relume.ModelError, match="no vision tower"):
        relume.VLMPipeline(vlm.save(tmp_path))
