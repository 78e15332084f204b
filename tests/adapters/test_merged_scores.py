"""A model with an adapter, against the model that PEFT merges."""

import warnings
from copy import deepcopy

import numpy as np
import pytest

import relume
from relume import Adapter, AdapterConfig
from tests.support import vlm_reference
from tests.support.adapters import random_modules, save_gguf_adapter, save_peft
from tests.support.logits import distance, load_transformers, relume_logits, transformers_logits
from tests.support.prompt_cache import prompt_of, watching_logits
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm

TOKENS = prompt_of(40)
TOLERANCE = 0.02  # as for the families themselves

ODD_SIZES = {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1, "intermediate_size": 301}
PATTERNS = {"rank_pattern": {"k_proj": 19, "layers.1.mlp.up_proj": 1}, "alpha_pattern": {r"layers\.0\..*": 3}}
DENSE = r".*(self_attn|linear_attn|shared_experts?|shared_mlp|mixer)\.(\w+_proj\w*|\w+put_linear)"
# A model_type, changes to its config, and PEFT's.
CASES = {
    "llama": ("llama", {}, {}),
    "odd sizes and patterns": ("llama", ODD_SIZES, {"use_rslora": True, **PATTERNS}),
    "some modules": ("qwen2", {}, {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]}),
    "phi3": ("phi3", {}, {}),
    "gpt2": ("gpt2", {}, {"fan_in_fan_out": True}),
    "gemma4": ("gemma4_text", {}, {}),
    "qwen3.5": ("qwen3_5_text", {}, {}),
    "qwen3.5 with experts": ("qwen3_5_moe_text", {}, {"target_modules": DENSE}),
    "lfm2": ("lfm2", {}, {}),
    "granite": ("granitemoehybrid", {}, {"target_modules": ["in_proj", "q_proj", "k_proj"]}),
    "nemotron": ("nemotron_h", {}, {"target_modules": r".*mixer\.(in|q|v|o|shared_experts\.up)_proj"}),
}


def adapted_by_peft(model, folder, **settings):
    """Saves a random adapter in `folder`, and returns the merged model."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})
    with warnings.catch_warnings(action="ignore"):
        adapted = get_peft_model(model, config).requires_grad_(False)
        for name, values in adapted.named_parameters():
            if "lora_B" in name:
                values.normal_(std=0.1)
        adapted.save_pretrained(folder, save_embedding_layers=False)
        return adapted.merge_and_unload()


def logits_with(model, adapters, **properties):
    """Of a prompt, and then of tokens that are forced one at a time."""
    pipeline = relume.LLMPipeline(model, adapters=adapters, threads=1, **properties)
    with watching_logits(rows := []):
        pipeline.generate([TOKENS[:-3]], max_new_tokens=1, echo=True)
        for end in (-2, -1, None):  # the prefix cache leaves one token to compute
            pipeline.generate([TOKENS[:end]], max_new_tokens=1, logprobs=1)
    return np.array([np.frombuffer(row, np.float32) for row in rows])


@pytest.mark.parametrize("case", CASES)
def test_logits_are_those_of_the_merged_model(case, tmp_path):
    model_type, changes, settings = CASES[case]
    model = tiny_model(model_type, **changes)
    folder = model.save(tmp_path / "model")
    merged = adapted_by_peft(load_transformers(folder), tmp_path / "adapter", **settings)
    expected, adapters = transformers_logits(merged, TOKENS), AdapterConfig(Adapter(tmp_path / "adapter"))
    assert distance(relume_logits(folder, TOKENS), expected) > 10 * TOLERANCE
    assert distance(logits_with(folder, adapters), expected) < TOLERANCE
    assert distance(logits_with(model.save_gguf(tmp_path / "model.gguf"), adapters), expected) < TOLERANCE


def merged_by_hand(model, *weighted):
    merged = deepcopy(model)
    for modules, factor in weighted:
        for name, (down, up) in modules.items():
            merged.tensors[name + ".weight"] += factor * up @ down
    return merged


@pytest.mark.parametrize("device", ["CPU", "TORCH:CPU"])
def test_weighted_adapters_add_up(device, tmp_path):
    model = tiny_model()
    first, second = random_modules(model, 1), random_modules(model, 2, rank=16, ending="q_proj.weight")
    pairs = [(Adapter(save_peft(tmp_path / "1", first)), 0.25), (Adapter(save_peft(tmp_path / "2", second)), -1.5)]
    merged = merged_by_hand(model, (first, 0.25 * 8 / 4), (second, -1.5 * 8 / 16))
    expected = transformers_logits(load_transformers(merged.save(tmp_path / "merged")), TOKENS)
    assert distance(logits_with(model.save(tmp_path / "m"), AdapterConfig(pairs), device=device), expected) < TOLERANCE


def test_quantised_weights_take_an_adapter(tmp_path):
    model = tiny_model()
    modules = random_modules(model)
    expected = relume_logits(merged_by_hand(model, (modules, 2)).save(tmp_path / "merged"), TOKENS)
    path, adapter = model.save_gguf(tmp_path / "q8.gguf", "Q8_0"), Adapter(save_peft(tmp_path / "a", modules))
    rounding = distance(relume_logits(path, TOKENS), relume_logits(model.save(tmp_path / "plain"), TOKENS))
    assert distance(logits_with(path, AdapterConfig(adapter)), expected) < 3 * rounding
    assert distance(relume_logits(path, TOKENS), expected) > 10 * rounding


@pytest.mark.parametrize("model_type", ["llama", "smollm3", "granite", "ministral3", "qwen3", "phi3", "qwen3_5_text"])
def test_a_gguf_adapter_has_the_rows_of_a_gguf_model(model_type, tmp_path):
    """What the converter makes of the merged matrices, less the plain ones, is factored again."""
    model = tiny_model(model_type)
    names = tuple(f"proj{ending}.weight" for ending in ("", "_qkv", "_z", "_a", "_b"))
    modules = {name: pair for name, pair in random_modules(model, ending=names).items() if "mtp" not in name}
    merged = merged_by_hand(model, (modules, 2))
    plain, factored = to_gguf(model), {}
    for name, values in to_gguf(merged).tensors.items():
        if (change := values - plain.tensors[name]).any():
            basis = np.linalg.qr(change[:, :4]).Q
            factored[name.removesuffix(".weight")] = basis.T @ change, basis / 2
    adapters = AdapterConfig(Adapter(save_gguf_adapter(tmp_path / "a.gguf", plain.architecture, factored, alpha=8)))
    expected = relume_logits(merged.save(tmp_path / "merged"), TOKENS)
    for base in (model.save(tmp_path / "model"), plain.save(tmp_path / "model.gguf")):
        assert distance(logits_with(base, adapters), expected) < TOLERANCE


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_vision_model_takes_an_adapter_on_its_decoder(family, tmp_path):
    folder, messages = tiny_vlm(family).save(tmp_path / "model"), [vlm_reference.question("What is it?", picture())]
    reference = vlm_reference.Reference(folder)
    inputs = reference.inputs(messages)
    if family != "idefics3":
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == reference.model.config.image_token_id).long()
    plain = reference.model(**inputs).logits[0, -1].numpy()
    merged = adapted_by_peft(reference.model, tmp_path / "a", target_modules=r".*(text|language)_model.*_proj")
    expected = merged(**inputs).logits[0, -1].numpy()
    core = vlm_reference.load_core(folder, adapters=AdapterConfig(Adapter(tmp_path / "a")))
    with watching_logits(rows := []):
        vlm_reference.ask(core, messages, max_new_tokens=1, logprobs=1)
    assert distance(np.frombuffer(rows[0], np.float32), expected) < TOLERANCE < distance(plain, expected) / 10
