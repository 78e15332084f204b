"""What the tests of every family leave out for Qwen3.5: its traps, Ollama's files, and the published models' shapes."""

import re
from dataclasses import replace

import numpy as np
import pytest

import relume
from relume.backends.caches import KVGroup, StateGroup
from relume.cli.main import main
from relume.formats.checkpoint import Checkpoint
from relume.formats.tensors import StoredTensor, TensorType
from relume.models.families import plan_model
from relume.models.metadata import MAX_TAPS
from relume.models.towers.families import plan_tower
from relume.sources.resolve import resolve
from tests.support.logits import distance, load_transformers, relume_logits, transformers_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import VOCAB_SIZE
from tests.support.tiny_vlms import HEADS, LAYERS, PATCH, WIDTH, picture, tiny_vlm
from tests.support.vlm_reference import ask, embeddings, load_core, question

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 80).tolist()
TOLERANCE = 0.02
MOE = "qwen3_5_moe_text"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return transformers_logits(load_transformers(tiny_model(MOE).save(tmp_path_factory.mktemp("moe"))), TOKENS)


@pytest.mark.parametrize(
    ("tensor", "mistake"),
    [
        ("blk.0.ssm_a", lambda rates: -np.exp(rates)),
        ("blk.0.ssm_dt.bias", np.zeros_like),
        ("blk.0.ssm_conv1d.weight", np.fliplr),
        ("blk.0.ssm_norm.weight", lambda weight: weight + 1),
        ("blk.3.attn_q_norm.weight", lambda weight: weight - 1),
        ("blk.3.attn_q.weight", lambda rows: rows.reshape(2, 4, 64, -1).swapaxes(0, 1).reshape(rows.shape)),
        ("blk.0.ffn_gate_inp_shexp.weight", np.zeros_like),
    ],
)
def test_a_misread_tensor_is_far_outside_the_tolerance(tensor, mistake, expected, tmp_path):
    model = to_gguf(tiny_model(MOE))
    model.tensors[tensor] = mistake(model.tensors[tensor])
    assert distance(relume_logits(model.save(tmp_path / "model.gguf"), TOKENS), expected) > 10 * TOLERANCE


def test_the_order_of_value_heads_matters(expected, tmp_path):
    model = to_gguf(tiny_model(MOE))
    model.keys["ssm.v_head_reordered"] = False
    assert distance(relume_logits(model.save(tmp_path / "model.gguf"), TOKENS), expected) > 10 * TOLERANCE


def test_a_wrong_count_of_drafting_blocks_drops_no_layer_silently(tmp_path):
    model = to_gguf(tiny_model(MOE))
    model.keys["nextn_predict_layers"] += 1
    with pytest.raises(relume.ModelError, match=r"blk\.4\..*no use for"):
        plan_model(resolve(model.save(tmp_path / "model.gguf")).open())


def test_the_longest_convolution_that_is_planned_also_runs(tmp_path):
    longest, longer = (tiny_model(MOE, linear_conv_kernel_dim=taps) for taps in (MAX_TAPS, MAX_TAPS + 1))
    assert np.isfinite(relume_logits(longest.save(tmp_path / "longest"), TOKENS)).all()
    with pytest.raises(relume.ModelError, match="linear_conv_kernel_dim"):
        plan_model(resolve(longer.save(tmp_path / "longer")).open())


def test_quantised_matrices_keep_their_rows_as_they_are(tmp_path):
    file = resolve(tiny_model(MOE).save_gguf(tmp_path / "model.gguf", "Q4_0")).open()
    matrices = plan_model(file).matrices
    for name, sources in {
        "layers.0.delta_output": ["blk.0.ssm_out"],
        "layers.0.qkv_gate": ["blk.0.attn_qkv", "blk.0.attn_gate"],
        "layers.3.qkv": ["blk.3.attn_q", "blk.3.attn_k", "blk.3.attn_v"],
    }.items():
        tensors = [file.tensors[source + ".weight"] for source in sources]
        stored = [row.tobytes() for tensor in tensors for row in tensor.data.reshape(tensor.shape[0], -1)]
        assert sorted(row.tobytes() for part in matrices[name] for row in part.read()) == sorted(stored)
        assert {part.type for part in matrices[name]} == {TensorType.Q4_0}


def test_quantising_safetensors_gives_the_blocks_of_the_gguf_package(tmp_path):
    """With a key head for each value head, both formats have one order. The rows of beta and alpha stay float."""
    model = tiny_model(MOE, linear_num_key_heads=6)
    file = model.save_gguf(tmp_path / "model.gguf", lambda name: "F32" if re.search("beta|alpha", name) else "Q8_0")
    quantised = relume_logits(model.save(tmp_path / "folder"), TOKENS, quantize="q8_0")
    assert np.array_equal(quantised, relume_logits(file, TOKENS))


def save_as_ollama(vlm, path):
    """By Ollama's converter: one file, with the drafting block and the tower under names close to transformers'."""
    file = vlm.decoder_as_gguf()
    del file.keys["nextn_predict_layers"], file.keys["full_attention_interval"]
    file.keys |= {"block_count": 5, "attention.head_count_kv": [0, 0, 0, 2, 0], "ssm.v_head_reordered": True}
    file.keys["rope.dimension_sections"] = file.keys["mrope_sections"] = file.keys["rope.dimension_sections"][:3]
    vision = {"block_count": LAYERS, "embedding_length": WIDTH, "attention.head_count": HEADS, "patch_size": PATCH}
    vision |= {name: vlm.images[name] for name in ("image_mean", "image_std")}
    file.keys |= {f"vision.{key}": value for key, value in vision.items()}
    renames = {"ssm_dt.bias": "ssm_dt", "blk.5.": "mtp.layers.0.", "model.visual": "v", "blocks": "blk"}
    renames |= {"patch_embed.proj": "patch_embed", "attn.proj": "attn_out"}
    tensors, file.tensors = file.tensors | vlm.tower, {}
    for name, values in tensors.items():
        name = re.sub("|".join(map(re.escape, renames)), lambda match: renames[match[0]], name)
        if "attn.qkv" in name:
            parts = zip("qkv", np.split(values, 3), strict=True)
            file.tensors |= {name.replace("attn.qkv", f"attn_{part}"): rows for part, rows in parts}
        elif "gate_inp_shexp" in name:
            file.tensors[name] = values[None]
        else:
            file.tensors[name] = values.reshape(-1, *values.shape[2:]) if values.ndim == 5 else values
    return file.save(path)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_ollamas_single_file_is_the_same_model(family, tmp_path):
    vlm = tiny_vlm(family)
    vlm.images["size"] = {"shortest_edge": 1 << 16, "longest_edge": 1 << 22}
    ollamas, folder = save_as_ollama(vlm, tmp_path / "model.gguf"), vlm.save(tmp_path / "folder")
    assert distance(relume_logits(ollamas, TOKENS), relume_logits(folder, TOKENS)) < TOLERANCE
    prompts = [ask(load_core(path, max_image_tokens=40), [question("Hm?", picture())])[0] for path in (ollamas, folder)]
    assert np.array_equal(*map(embeddings, prompts))


def test_the_command_finds_the_mmproj_beside_the_model(tmp_path, capsys):
    from PIL import Image

    vlm = tiny_vlm("qwen3_5")
    model, _ = vlm.save_gguf(tmp_path)
    Image.fromarray(picture()).save(cat := tmp_path / "cat.jpg")
    assert main(["generate", str(model), "--image", str(cat), "What animal is this?", "--max-new-tokens", "8"]) == 0
    pipe = relume.VLMPipeline(vlm.save(tmp_path / "folder"), threads=1)
    answer = pipe.generate("What animal is this?", images=[cat], max_new_tokens=8).texts[0]
    assert capsys.readouterr().out.strip() == answer.strip() != ""


def test_an_mmproj_that_states_no_limits_gets_64_to_4096_tokens_of_32_pixels(tmp_path):
    vlm = tiny_vlm("qwen3_5")
    del vlm.images["size"]
    assert plan_tower(resolve(vlm.save_gguf(tmp_path)[1]).open(), {}).config.pixel_range == (64 * 1024, 4096 * 1024)


def test_a_folder_without_its_processor_gets_qwen3_5s_colours_and_limits_not_qwen2s(tmp_path):
    config = plan_tower(resolve(tiny_vlm("qwen3_5").save(tmp_path)).open(), {}).config
    assert config.mean == config.std == (0.5, 0.5, 0.5)
    assert config.pixel_range == (64 * 1024, 16384 * 1024)


def test_an_mmproj_with_deepstack_is_refused_by_name(tmp_path):
    model, mmproj = tiny_vlm("qwen3_5").save_gguf(tmp_path)[0], tiny_vlm("qwen3_vl").save_gguf(tmp_path / "other")[1]
    with pytest.raises(relume.ModelError, match="DeepStack"):
        relume.VLMPipeline(model, mmproj=mmproj)


def published(model_type, tied, tower, layers, width, heads, kv_heads, value_heads, **more):
    """A config.json with the keys of the published ones."""
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = {
        "model_type": model_type + "_text",
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
        "hidden_size": width,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "attention_bias": False,
        "attn_output_gate": True,
        "rope_parameters": {**rope, "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        **more,
    }
    vision = dict(zip(("depth", "hidden_size", "intermediate_size", "num_heads"), tower, strict=True))
    vision |= {"hidden_act": "gelu_pytorch_tanh", "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
    vision |= {"num_position_embeddings": 2304, "out_hidden_size": width, "deepstack_visual_indexes": []}
    return {"model_type": model_type, "text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


SMALL_TOWER, MIDDLE_TOWER, LARGE_TOWER = (12, 768, 3072, 12), (24, 1024, 4096, 16), (27, 1152, 4304, 16)
EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
PUBLISHED = {
    "0.8B": published("qwen3_5", True, SMALL_TOWER, 24, 1024, 8, 2, 16, intermediate_size=3584),
    "4B": published("qwen3_5", True, MIDDLE_TOWER, 32, 2560, 16, 4, 32, intermediate_size=9216),
    "27B": published("qwen3_5", False, LARGE_TOWER, 64, 5120, 24, 4, 48, intermediate_size=17408),
    "35B-A3B": published("qwen3_5_moe", False, LARGE_TOWER, 40, 2048, 16, 2, 32, **EXPERTS),
}
PUBLISHED["27B"]["text_config"] |= {"output_gate_type": "swish", "partial_rotary_factor": 0.25}  # as in 3.6 and 3.8
PUBLISHED["35B-A3B"]["text_config"]["shared_expert_intermediate_size"] = 512
PROCESSOR = {"size": {"longest_edge": 16777216, "shortest_edge": 65536}, "image_mean": [0.5] * 3}
PROCESSOR |= {"image_std": [0.5] * 3, "patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}


def without_weights(config):
    """The names and shapes that transformers gives the model. All are views of one array, which nothing writes."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**config))
    parameters = dict(model.named_parameters())
    zeros = np.zeros(2 * max(values.numel() for values in parameters.values()), np.uint8)
    tensors = {
        name: StoredTensor(name, TensorType.BF16, tuple(values.shape), zeros[: 2 * values.numel()])
        for name, values in parameters.items()
    }
    tensors["mtp.norm.weight"] = replace(tensors["model.language_model.norm.weight"], name="mtp.norm.weight")
    return Checkpoint("safetensors", config, tensors)


@pytest.mark.parametrize(
    ("size", "state_mib", "kv_kib"), [("0.8B", 19.3, 12), ("4B", 50.2, 32), ("27B", 149.6, 64), ("35B-A3B", 62.8, 20)]
)
def test_the_published_sizes_can_be_planned(size, state_mib, kv_kib):
    checkpoint = without_weights(PUBLISHED[size])
    config, tower = plan_model(checkpoint).config, plan_tower(checkpoint, PROCESSOR).config
    state, kv = config.stack.cache_groups
    assert isinstance(state, StateGroup) and isinstance(kv, KVGroup)
    assert state.layers * sum(state.sizes) * 4 / 2**20 == pytest.approx(state_mib, abs=0.06)
    assert kv.layers * kv.kv_heads * kv.head_size * 4 == kv_kib * 1024
    assert config.stack.ropes[0].axes == (0, 1, 2) * 10 + (0, 1)
    assert (tower.output_width, tower.tile_size, tower.pixel_range) == (config.width, 768, (65536, 16777216))
