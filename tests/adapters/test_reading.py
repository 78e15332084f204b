"""Where adapters come from, what is refused, and AdapterConfig."""

import pickle

import gguf
import numpy as np
import pytest

import relume
from relume import Adapter, AdapterConfig, ConfigError, ModelError
from tests.support.adapters import PREFIX, random_modules, save_gguf_adapter, save_peft
from tests.support.tiny_models import tiny_model

MODEL = tiny_model()
MODULES = random_modules(MODEL)
QUERIES = "model.layers.0.self_attn.q_proj"
DOWN, UP = MODULES[QUERIES]


def test_a_file_alone_has_no_scale_as_in_openvino_genai(tmp_path, caplog):
    file = save_peft(tmp_path / "a", MODULES, lora_alpha=12) / "adapter_model.safetensors"
    assert {module.scale for module in Adapter(file.parent).modules.values()} == {3}
    unscaled = Adapter(save_peft(tmp_path / "b", MODULES, lora_alpha=4))
    assert not caplog.text
    content = np.fromfile(file, np.uint8)
    forms = Adapter(file), Adapter(bytes(file)), Adapter(relume.Tensor(content)), Adapter(safetensor=content)
    assert {adapter.digest for adapter in forms} == {unscaled.digest}
    assert "trained with a factor of 3; give its folder" in caplog.text


def test_hub_names(hub, tmp_path):
    folder = save_peft(tmp_path / "a", MODULES)
    file = save_gguf_adapter(tmp_path / "a.gguf", "llama", {"blk.0.attn_q": (DOWN, UP)}, 8)
    hub.push_folder("owner/peft", folder)
    hub.push("owner/peft", {"optimizer.pt": b"0", **{f"step-5/{each.name}": each for each in folder.iterdir()}})
    hub.push("owner/gguf", {"tuned-F16.gguf": file, "tuned-Q8_0.gguf": b"0"})
    assert Adapter("owner/peft").digest == Adapter("owner/peft:step-5/").digest == Adapter(folder).digest
    assert Adapter("owner/gguf:F16").digest == Adapter(file).digest
    assert not {"optimizer.pt", "tuned-Q8_0.gguf"} & set(hub.downloads)
    asked = len(hub.requests)
    assert Adapter("owner/peft")
    assert len(hub.requests) == asked
    with pytest.raises(ModelError, match=r"tuned-F16.gguf.*name one of these"):
        Adapter("owner/gguf")


def test_a_gguf_adapter_may_be_q8_0(tmp_path):
    pair = random_modules(MODEL, rank=32)[QUERIES]
    (module,) = Adapter(
        save_gguf_adapter(tmp_path / "a.gguf", "llama", {"blk.0.attn_q": pair}, 8, "Q8_0")
    ).modules.values()
    kind = gguf.GGMLQuantizationType.Q8_0
    assert np.array_equal(module.up, gguf.dequantize(gguf.quantize(pair[1], kind), kind))
    assert module.scale == 0.25


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({}, {"use_dora": True}, r"DoRA \(use_dora\)"),
        ({}, {"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({}, {"init_lora_weights": "pissa"}, "'pissa', which changes the model's own weights"),
        ({}, {"alora_invocation_tokens": [4]}, "activated LoRA"),
        ({}, {"target_parameters": ["experts.down_proj"]}, "such as experts"),
        ({}, {"lora_alpha": "8"}, "lora_alpha' must be a number"),
        ({}, {"alpha_pattern": {"(": 1}}, "no regular expression"),
        ({f"{QUERIES}.lora_magnitude_vector": UP}, {}, "DoRA"),
        ({"lm_head.weight": UP}, {}, "saved modules.*lm_head"),
        ({f"{QUERIES}.base_layer.bias": UP}, {}, "biases"),
        ({"model.embed_tokens.lora_embedding_A": UP}, {}, "LoRA on embeddings"),
        ({"model.other.lora_A.weight": DOWN}, {}, "lacks lora_B"),
        ({f"{QUERIES}.lora_A.weight": DOWN[:3]}, {}, "do not fit each other"),
        ({f"{QUERIES}.lora_A.weight": DOWN * np.nan}, {}, "NaN"),
    ],
)
def test_what_relume_lacks_is_named(tensors, settings, message, tmp_path):
    folder = save_peft(tmp_path, MODULES, {PREFIX + name: values for name, values in tensors.items()}, **settings)
    with pytest.raises(ModelError, match=message):
        Adapter(folder)


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        (random_modules(tiny_model(hidden_size=128)), "made for another model: its .* has shape"),
        (random_modules(tiny_model(num_hidden_layers=5)), "made for another model: .* layers"),
        ({"model.layers.0.linear_attn.in_proj_z": (DOWN, UP)}, "in_proj_z', which is no linear module of this model"),
        ({"model.vision_model.encoder.layers.0.self_attn.q_proj": (DOWN, UP)}, "a vision or audio tower"),
        ({"lm_head": (DOWN, UP)}, "the output matrix"),
        ({"model.layers.0.mlp.experts.3.up_proj": (DOWN, UP)}, "adapts experts"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(modules, message, tmp_path):
    adapters, folder = AdapterConfig(Adapter(save_peft(tmp_path / "a", modules))), MODEL.save(tmp_path / "model")
    with pytest.raises(ModelError, match=message):
        relume.LLMPipeline(folder, adapters=adapters)
    with pytest.raises(ModelError, match=message):
        relume.LLMPipeline(folder).generate("Hello", max_new_tokens=1, adapters=adapters)


def test_what_is_no_adapter_is_refused(tmp_path):
    model, incomplete = MODEL.save(tmp_path / "model"), save_peft(tmp_path / "a", MODULES)
    (incomplete / "adapter_config.json").unlink()
    (tmp_path / "adapter_model.bin").write_bytes(b"0")
    for given, message in [
        (model, "has no adapter_model.safetensors"),
        (model / "model.safetensors", "no lora_A and lora_B"),
        (MODEL.save_gguf(tmp_path / "model.gguf"), "a model, not an adapter"),
        (incomplete, "lacks adapter_config.json"),
        (tmp_path, "pickled"),
        (tmp_path / "missing", "does not exist"),
        (7, "7 is no adapter"),
    ]:
        with pytest.raises(ModelError, match=message):
            Adapter(given)


def test_adapter_config(tmp_path):
    a, b, mode = Adapter(save_peft(tmp_path, MODULES)), Adapter(tmp_path), AdapterConfig.Mode.MODE_FUSE
    assert not any([Adapter(), AdapterConfig(), AdapterConfig(mode), AdapterConfig([], mode=mode)])
    assert AdapterConfig(a, mode) == AdapterConfig(adapters=[a]) == AdapterConfig(adapter=a, alpha=1)
    assert AdapterConfig(a, 2, mode) == AdapterConfig([(a, 2)], mode) != AdapterConfig(b, 2)
    config = AdapterConfig().add(a).add(b, 0.5).set_alpha(a, 3)
    assert (config.get_adapters(), config.get_alpha(b)) == ([a, b], 0.5)
    assert [alpha for _, alpha in pickle.loads(pickle.dumps(config)).get_adapters_and_alphas()] == [3, 0.5]
    assert config.remove(b).get_adapters_and_alphas() == [(a, 3)]
    for mistake, message in [
        (lambda: config.add(a), "already"),
        (lambda: config.get_alpha(b), "not in this AdapterConfig"),
        (lambda: config.add(Adapter()), "empty"),
        (lambda: config.set_adapters_and_alphas([(b, 1), (a, np.nan)]), "alpha must be a finite number"),
        (lambda: AdapterConfig("path"), "expected an Adapter"),
        (lambda: AdapterConfig([a], 2), "alpha goes with one adapter"),
    ]:
        with pytest.raises(ConfigError, match=message):
            mistake()
    assert config == AdapterConfig(a, 3)
