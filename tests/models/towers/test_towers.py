"""Every family against transformers, from both formats."""

import json
import re
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from PIL import Image

import relume
from relume.models.blocks.clipped import Clip
from relume.models.families import gemma4
from relume.models.stack import Stack
from tests.support.logits import BLOCK_SIZE, distance
from tests.support.tiny_tokenizer import VOCAB_SIZE
from tests.support.tiny_vlms import FAMILIES, GEMMA4S, QWEN4S, TILE, picture, tiny_vlm
from tests.support.vlm_reference import Reference, ask, embeddings, load_core, question, reply

TOLERANCE = 0.02  # keys and values are F16
PICTURES = [picture(50, 30, 1), picture(27, 61, 2), picture(90, 90, 3)]
BOUND = "model.vision_tower.encoder.layers.0.mlp.up_proj.input_min"
# The tiny tokenizer's picture tokens would be taken for pictures by transformers.
NO_PICTURE_TOKENS = dict.fromkeys(range(VOCAB_SIZE, VOCAB_SIZE + 16), -np.inf)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tiny_vlm(family).save(tmp_path_factory.mktemp(family))
        return folder, Reference(folder)

    return save


def compare(core, reference, messages):
    """The request, and how far its log-probabilities lie from those of transformers."""
    prompt, request = ask(core, messages, logprobs=20, logit_bias=NO_PICTURE_TOKENS)
    output, inputs = request.results()[0], reference.inputs(messages)
    assert prompt.tokens == inputs["input_ids"][0].tolist()
    rows = zip(reference.log_probs(inputs, output.generated_ids), output.top_log_probs, strict=True)
    ours, theirs = np.array([(value, row[token]) for row, top in rows for token, value in top.items()]).T
    return request, distance(ours, theirs)


def check(core, reference, messages):
    request, error = compare(core, reference, messages)
    assert error < TOLERANCE
    return request


@pytest.mark.parametrize(
    ("family", "kind"), [*product(FAMILIES, ["safetensors", "gguf"]), *product(QWEN4S[1:], ["safetensors"])]
)
def test_two_turns_agree_with_transformers(family, kind, saved, tmp_path):
    folder, reference = saved(family)
    if kind == "gguf":
        model, mmproj = tiny_vlm(family).save_gguf(tmp_path)
        budget = {"max_image_tokens": 70} if family in GEMMA4S else {}  # the folder's, for which GGUF has no key
        core = load_core(model, relume.Tokenizer(folder), mmproj=mmproj, **budget)
    else:
        core = load_core(folder)
    chat = [question("What is this?", PICTURES[0])]
    first = check(core, reference, chat)
    second = check(core, reference, [*chat, reply("A small fox."), question("And these?", *PICTURES[1:])])
    step = BLOCK_SIZE if family.startswith(("qwen3_5", "qwen4")) else 1  # a state is kept only where a block ends
    assert second.stats.cached_tokens >= first.stats.prompt_tokens // step * step > 0


def with_blocks(config, half, **changes):
    layers = [replace(layer, **{half: replace(getattr(layer, half), **changes)}) for layer in config.stack.layers]
    return replace(config, stack=Stack(tuple(layers)))


def without(*names):
    return lambda weights: {name: weight for name, weight in weights.items() if name not in names}


def swapping(one, other):
    """The weights under two prefixes."""
    names = {one: other, other: one}
    return lambda weights: {
        re.sub(f"^({one}|{other})", lambda at: names[at[0]], name): each for name, each in weights.items()
    }


@pytest.mark.parametrize(
    ("family", "name", "mistake"),
    [
        ("qwen2_vl", "grid_positions", lambda _: False),
        ("qwen2_5_vl", "config", lambda config: with_blocks(config, "mixer", window=0)),
        ("qwen2_5_vl", "config", lambda config: with_blocks(config, "mixer", window=config.window)),
        ("qwen3_5", "grid_positions", lambda _: False),
        ("qwen3_5", "_side", lambda side: side - 1),  # of the learned positions
        ("qwen4_moe", "grid_positions", lambda _: False),
        ("qwen3_vl", "grid_positions", lambda _: False),
        ("qwen3_vl", "_weights", swapping("taps.0", "taps.2")),
        ("gemma3", "mutual", lambda _: False),
        ("gemma4", "config", lambda config: with_blocks(config, "mixer", clips=(Clip(),) * 4)),
        ("gemma4", "config", lambda config: with_blocks(config, "feed_forward", clips=(Clip(),) * 3)),
        ("gemma4", "config", lambda config: replace(config, channels_last=False)),
        ("gemma4_26b", "mutual", lambda _: False),
        ("gemma4_26b", "_weights", without("standard_factors")),
        ("gemma4_unified", "_weights", swapping("rows", "columns")),
        ("llava", "config", lambda config: replace(config, stack=Stack(config.stack.layers[:2]))),
        ("idefics3", "config", lambda config: replace(config, resample=2)),
    ],
)
def test_a_planted_mistake_shows(family, name, mistake, saved):
    folder, reference = saved(family)
    core = load_core(folder)
    tower = core.tower.prompter().tower
    setattr(tower, name, mistake(getattr(tower, name)))
    assert compare(core, reference, [question("What is this?", PICTURES[0])])[1] > 5 * TOLERANCE


def test_seeing_ahead_in_gemma_4s_full_layers_would_show(saved, monkeypatch):
    read = gemma4.read_attention
    monkeypatch.setattr(gemma4, "read_attention", lambda keys: [replace(each, sees_ahead=True) for each in read(keys)])
    folder, reference = saved("gemma4_26b")
    assert compare(load_core(folder), reference, [question("What is this?", PICTURES[0])])[1] > 5 * TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_vl", *GEMMA4S])
def test_embeddings_agree_with_transformers_on_either_device(family, saved):
    folder, reference = saved(family)
    chat = [question("And these?", *PICTURES)]
    for device in ("CPU", "TORCH:CPU"):
        core = load_core(folder, device=device)
        assert distance(embeddings(ask(core, chat)[0]), reference.embeddings(reference.inputs(chat))) < TOLERANCE / 4
        check(core, reference, [question("What is this?", PICTURES[0])])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen3_5", "llava", "gemma3"])
def test_pictures_of_any_shape_become_the_same_patches(family, saved):
    folder, reference = saved(family)
    tower = load_core(folder).tower.prompter().tower
    sizes = [
        (1, 1),
        (32, 32),
        (96, 33),
        (33, 97),
        (150, 1),
        (2, 140),
        *np.random.default_rng(0).integers(3, 200, (40, 2)),
    ]
    for size in sizes:
        image = Image.fromarray(picture(*map(int, size)))
        tiles = tower.cut(tower.config, image, tower.tiling(image.size, None))
        expected = np.array(reference.images([image])["pixel_values"])
        if family.startswith("qwen"):
            patches, *_, merged = tower.inputs(*tiles)[:7]
            ours = patches[merged.ravel()]
        else:
            ours = ((np.array(tiles) / 255 - tower.config.mean) / tower.config.std).transpose(0, 3, 1, 2)
            expected = expected.reshape(-1, 3, TILE, TILE)
        np.testing.assert_allclose(ours, expected, atol=1e-5, err_msg=str(size))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_as_transformers_saves_it_today(family, saved, tmp_path):
    reference = saved(family)[1]
    reference.model.save_pretrained(tmp_path, save_original_format=False)
    reference.tokenizer.save_pretrained(tmp_path)
    images = reference.images.to_dict() | (tiny_vlm(family).images if family == "gemma4_unified" else {})
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": images}))
    check(load_core(tmp_path), reference, [question("What is this?", PICTURES[0])])


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl", "qwen2_5_vl"])
def test_an_older_mmproj(family, saved, tmp_path):
    model, mmproj = tiny_vlm(family).save_gguf(tmp_path, older=True)
    folder, reference = saved(family)
    check(load_core(model, relume.Tokenizer(folder), mmproj=mmproj), reference, [question("Hm?", PICTURES[0])])


@pytest.mark.parametrize("size", [(1, 1), (4000, 1), (1, 4000)])
@pytest.mark.parametrize("family", FAMILIES)
def test_extreme_shapes_work(family, size, saved):
    prompt, request = ask(load_core(saved(family)[0]), [question("Hm?", picture(*size))])
    assert request.status == relume.GenerationStatus.FINISHED
    assert np.isfinite(embeddings(prompt)).all()


@pytest.mark.parametrize(
    ("family", "most", "expected"), [("idefics3", 16, 16), ("idefics3", 100, 80), ("qwen2_vl", 7, 6), ("qwen3_5", 7, 6)]
)
def test_max_image_tokens_is_kept_for_every_shape(family, most, expected, saved):
    core = load_core(saved(family)[0], max_image_tokens=most)
    sizes = [(90, 60), (1, 1), (4000, 1), (3, 900), (500, 500)]
    counts = [ask(core, [question("Hm?", picture(*size))])[0].tokens.count(VOCAB_SIZE) for size in sizes]
    assert counts[0] == expected
    assert 0 < min(counts) <= max(counts) <= most


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("idefics3", lambda model: model.tower.update({"model.connector.extra": np.ones(2)}), "no use for"),
        ("idefics3", lambda model: model.tower.pop("model.vision_model.post_layernorm.bias"), "lacks tensor"),
        ("idefics3", lambda model: model.config.update(scale_factor=3), "image_size"),
        ("idefics3", lambda model: model.images.update(do_normalize=False), "do_normalize"),
        ("gemma3", lambda model: model.images.update(do_pan_and_scan=True), "do_pan_and_scan"),
        ("gemma3", lambda model: model.config.update(mm_tokens_per_image=9), "mm_tokens_per_image"),
        ("llava", lambda model: model.config.update(vision_feature_layer=[-2, -3]), "vision_feature_layer"),
        ("qwen2_vl", lambda model: model.config["vision_config"].update(num_heads=5), "divisor"),
        ("qwen3_5", lambda model: model.config["vision_config"].update(deepstack_visual_indexes=[1]), "deepstack"),
        ("gemma4", lambda model: model.images.update(max_soft_tokens=100), "max_soft_tokens"),
        ("gemma4", lambda model: model.images.update(pooling_kernel_size=2), "pooling_kernel_size"),
        ("gemma4", lambda model: model.config["vision_config"].update(standardize=True), "lacks tensor"),
        ("gemma4", lambda model: model.tower.update({BOUND: np.array(np.nan)}), "at most its maximum"),
        ("gemma4", lambda model: model.config["text_config"].update(pad_token_id=1), "pad_token_id"),
        ("gemma4_26b", lambda model: model.config["vision_config"].update(standardize=False), "no use for"),
    ],
)
def test_what_would_run_wrongly_is_refused(family, change, message, tmp_path):
    change(model := tiny_vlm(family))
    with pytest.raises(relume.ModelError, match=message):
        relume.VLMPipeline(model.save(tmp_path), threads=1)
