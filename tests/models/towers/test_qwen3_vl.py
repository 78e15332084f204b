"""What the tests of every tower leave out for Qwen3-VL: its decoder on text, DeepStack, and Ollama's files."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import relume
from tests.formats.test_quantized import as_fp8
from tests.support.logits import distance, llama_cpp_logits, relume_logits, transformers_logits
from tests.support.tiny_models import TinyModel, tiny_model
from tests.support.tiny_qwen3_vl import as_published, save_with_whole_rope
from tests.support.tiny_tokenizer import VOCAB_SIZE
from tests.support.tiny_vlms import HEADS, LAYERS, PATCH, WIDTH, picture, tiny_vlm
from tests.support.vlm_reference import Reference, ask, embeddings, load_core, question

BOTH = ["qwen3_vl", "qwen3_vl_moe"]
TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()
TOLERANCE = 0.02


@pytest.mark.parametrize("inner", [32, 64, 96])  # with the first two, one of the stacks is square
def test_experts_are_read_whichever_way_round_they_are(inner, tmp_path):
    vlm = tiny_vlm("qwen3_vl_moe")
    vlm.text = tiny_model(**vlm.text.config | {"moe_intermediate_size": inner, "mlp_only_layers": [1]})
    vlm.config["text_config"] |= {"moe_intermediate_size": inner, "mlp_only_layers": [1]}
    expected = relume_logits(vlm.text.save(tmp_path / "qwen3"), TOKENS)  # on text, it is Qwen3
    assert np.array_equal(relume_logits(vlm.save(tmp_path / "published"), TOKENS), expected)
    stacked = {name: each.swapaxes(1, 2) if each.ndim == 3 else each for name, each in as_published(vlm.text).items()}
    assert np.array_equal(
        relume_logits(TinyModel(vlm.config["text_config"], stacked).save(tmp_path / "resaved"), TOKENS), expected
    )


@pytest.mark.parametrize("family", BOTH)
def test_text_alone_agrees_with_transformers(family, tmp_path):
    folder = (vlm := tiny_vlm(family)).save(tmp_path)
    expected = transformers_logits(Reference(folder).model, TOKENS)
    for path in (folder, vlm.decoder_as_gguf().save(tmp_path / "model.gguf")):
        assert distance(relume_logits(path, TOKENS), expected) < TOLERANCE


@pytest.mark.peer
@pytest.mark.parametrize("family", BOTH)
def test_text_alone_agrees_with_llama_cpp(family, tmp_path):
    path = save_with_whole_rope(tiny_vlm(family), tmp_path / "model.gguf")
    assert distance(relume_logits(path, TOKENS), llama_cpp_logits(path, TOKENS)) < TOLERANCE


def test_the_mixture_in_fp8_as_qwen_publishes_it(tmp_path):
    """Its experts' stacks are transposed, scales and all, and its tower stays in floats."""
    vlm, answers = tiny_vlm("qwen3_vl_moe"), []
    stored, plain = (load((vlm.save(tmp_path) / "model.safetensors").read_bytes()) for _ in range(2))
    for name in [name for name in plain if name.endswith(("_proj", "_proj.weight"))]:
        parts = [as_fp8(matrix.numpy(), (32, 32)) for matrix in plain[name].reshape(-1, *plain[name].shape[-2:])]
        codes, scales = (torch.stack([each[key] for each in parts]).squeeze(0) for key in parts[0])
        stored |= {name: codes, name + "_scale_inv": scales}
        plain[name] = torch.stack([Fp8Dequantize(None).convert(each)["weight"] for each in parts]).squeeze(0).bfloat16()
    for tensors, settings in (plain, None), (stored, {"quant_method": "fp8", "weight_block_size": [32, 32]}):
        vlm.config["quantization_config"] = settings
        save_file(tensors, (folder := vlm.save(tmp_path / str(len(answers)))) / "model.safetensors")
        answers.append(ask(load_core(folder), [question("Hm?", picture())], logprobs=5)[1].results())
    assert answers[0] == answers[1]


def save_as_ollama(vlm, path):
    """As Ollama published it: one file, without some of llama.cpp's keys, and a tower named much as in transformers."""
    file = vlm.decoder_as_gguf()
    file.keys["rope.mrope_section"] = file.keys.pop("rope.dimension_sections")[:3]
    for key in ("n_deepstack_layers", "expert_feed_forward_length"):
        file.keys.pop(key, None)
    if "expert_count" in file.keys:
        file.keys["feed_forward_length"] = 128  # of no matrix
    vision = {"block_count": LAYERS, "embedding_length": WIDTH, "attention.head_count": HEADS, "patch_size": PATCH}
    vision |= {name: vlm.images[name] for name in ("image_mean", "image_std")}
    vision["deepstack_visual_indexes"] = vlm.config["vision_config"]["deepstack_visual_indexes"]
    file.keys |= {f"vision.{key}": value for key, value in vision.items()}
    renames = {"model.visual": "v", "blocks": "blk", "patch_embed.proj": "patch_embed", "attn.proj": "attn_out"}
    renames["merger_list"] = "merger"
    for name, values in vlm.tower.items():
        name = re.sub("|".join(map(re.escape, renames)), lambda match: renames[match[0]], name)
        if "attn.qkv" in name:
            parts = zip("qkv", np.split(values, 3), strict=True)
            file.tensors |= {name.replace("attn.qkv", f"attn_{part}"): rows for part, rows in parts}
        else:
            file.tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    return file.save(path)


@pytest.mark.parametrize("family", BOTH)
def test_ollamas_single_file_is_the_same_model(family, tmp_path):
    vlm = tiny_vlm(family)
    vlm.images["size"] = {"shortest_edge": 1 << 16, "longest_edge": 1 << 22}
    paths = save_as_ollama(vlm, tmp_path / "model.gguf"), vlm.save(tmp_path / "folder")
    (one, first), (other, second) = (
        ask(load_core(path, max_image_tokens=40), [question("Hm?", picture())], logprobs=1) for path in paths
    )
    assert np.array_equal(embeddings(one), embeddings(other))
    assert first.results()[0].generated_log_probs == pytest.approx(second.results()[0].generated_log_probs, abs=1e-3)


@pytest.mark.parametrize(("taps", "message"), [([0, 0], "different layers"), ([0, 4], "among the tower's 4")])
def test_taps_that_cannot_be_are_refused(taps, message, tmp_path):
    (vlm := tiny_vlm("qwen3_vl")).config["vision_config"]["deepstack_visual_indexes"] = taps
    with pytest.raises(relume.ModelError, match=message):
        relume.VLMPipeline(vlm.save(tmp_path))


def test_a_tower_with_other_taps_does_not_fit(tmp_path):
    model, mmproj = tiny_vlm("qwen3_vl").save_gguf(tmp_path)[0], tiny_vlm("qwen3_5").save_gguf(tmp_path / "other")[1]
    with pytest.raises(relume.ModelError, match="0 DeepStack layers, and the model takes 2"):
        relume.VLMPipeline(model, mmproj=mmproj)
