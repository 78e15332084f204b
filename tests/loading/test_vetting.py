"""A hub model is judged by its headers, before its weights are downloaded."""

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

import relume
from relume import ConfigError, LLMPipeline, ModelError, VLMPipeline
from relume.loading.options import LoadOptions
from relume.loading.vetting import find_model, plan_decoder
from relume.sources.resolve import resolve
from tests.support.gguf_files import write_gguf
from tests.support.tiny_gguf import to_gguf
from tests.support.tiny_models import CONFIGS, tiny_model
from tests.support.tiny_vlms import picture, tiny_vlm


@pytest.fixture(autouse=True)
def short_first_read(monkeypatch):
    """A tiny model's header then takes several reads, as a real one's does."""
    monkeypatch.setattr("relume.sources.preview._FIRST_BYTES", 512)


def answer(model, **properties):
    return LLMPipeline(model, **properties).generate("Hello", max_new_tokens=4)


@pytest.mark.parametrize("family", CONFIGS)
def test_every_family_is_planned_as_it_is_from_disk(hub, tmp_path, family):
    hub.push_folder("owner/name", folder := tiny_model(family).save(tmp_path / "model"))
    preview = resolve("owner/name", download=False)
    assert plan_decoder(preview)[1].config == plan_decoder(resolve(folder))[1].config
    assert hub.weights_downloaded() == []


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_model_that_passes_is_downloaded_and_runs(hub, tiny_llama_gguf, serves_ranges):
    hub.serves_ranges = serves_ranges
    hub.push("owner/name", {"m-F32.gguf": tiny_llama_gguf})
    assert answer("hf.co/owner/name:F32") == answer(tiny_llama_gguf)
    assert 0 < max(stop for _, _, stop in hub.ranges) < tiny_llama_gguf.stat().st_size / 4


def test_a_ggufs_tokenizer_is_read_from_its_header(hub, tiny_llama_gguf):
    hub.push("owner/name", {"m-F32.gguf": tiny_llama_gguf})
    remote, local = relume.Tokenizer("owner/name:F32"), relume.Tokenizer(tiny_llama_gguf)
    assert (remote.encode_ids("Hello"), remote.chat_template) == (local.encode_ids("Hello"), local.chat_template)
    assert hub.downloads == []


def test_a_tokenizer_is_downloaded_where_its_header_cannot_be_had_alone(hub, tiny_llama_gguf, monkeypatch):
    monkeypatch.setattr("relume.sources.hub_client._MOST_SKIPPED", 0)
    hub.serves_ranges = False
    hub.push("owner/name", {"m.gguf": tiny_llama_gguf})
    assert relume.Tokenizer("owner/name").get_vocab() == relume.Tokenizer(tiny_llama_gguf).get_vocab()
    assert hub.downloads == ["m.gguf"]


def test_a_tensor_whose_values_are_checked_is_no_reason_to_refuse(hub, tmp_path):
    model = to_gguf(tiny_model())
    model.tensors["rope_freqs.weight"] = np.linspace(1, 8, model.keys["rope.dimension_count"] // 2)
    hub.push("owner/name", {"m.gguf": (file := model.save(tmp_path / "m.gguf"))})
    planned = plan_decoder(resolve("owner/name", download=False))[1]
    for name, values in plan_decoder(resolve(file))[1].vectors.items():
        assert not name.startswith("ropes.") or np.array_equal(values, planned.vectors[name])
    assert answer("owner/name") == answer(file)


def test_headers_are_read_with_the_users_token(hub, tiny_llama_gguf, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    hub.push("owner/name", {"m.gguf": tiny_llama_gguf})
    find_model("owner/name", LoadOptions())
    assert {request["Authorization"] for request in hub.requests if "Range" in request} == {"Bearer made-up"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content.replace(b"llama", b"lamia"), "does not run the 'lamia' architecture"),
        (lambda content: content.replace(b"gpt-2", b"novel"), "novel"),
        (lambda content: content.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "lacks tensor"),
        (lambda content: content[:-100], r"owner/name:m.gguf is cut off"),
        (lambda content: content[:1000], "cut off"),
        (lambda content: b"", "is empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
    ],
)
def test_a_gguf_that_cannot_run_is_not_downloaded(hub, tiny_llama_gguf, spoil, message):
    hub.push("owner/name", {"m.gguf": spoil(tiny_llama_gguf.read_bytes())})
    with pytest.raises(ModelError, match=message):
        LLMPipeline("owner/name")
    assert hub.downloads == []


def test_a_type_in_the_last_shard_is_seen(hub, tmp_path):
    (folder := tmp_path / "split").mkdir()
    tensors = {"a": np.ones(8, np.float32), "b": (np.zeros((1, 54), np.uint8), gguf.GGMLQuantizationType.TQ1_0)}
    write_gguf(folder / "m.gguf", tensors=tensors, split_max_tensors=1)
    hub.push_folder("owner/name", folder)
    with pytest.raises(ModelError, match=r"00002-of-00002.gguf stores tensor 'b' as TQ1_0"):
        LLMPipeline("owner/name")
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "novel"}, "does not run the 'novel' architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ"),
        ({"rope_scaling": {"rope_type": "novel"}}, "novel"),
        ({"intermediate_size": 32}, "has shape"),
    ],
)
def test_a_config_that_cannot_run_costs_no_weights(hub, tmp_path, config, message):
    model = tiny_model()
    model.config |= config
    hub.push_folder("owner/name", model.save(tmp_path / "model"))
    with pytest.raises(ModelError, match=message):
        LLMPipeline("owner/name")
    assert hub.weights_downloaded() == []


def test_a_model_needs_a_tokenizer_unless_it_is_given_one(hub, tiny_llama):
    hub.push("owner/name", {name: tiny_llama / name for name in ("config.json", "model.safetensors")})
    with pytest.raises(ModelError, match="tokenizer"):
        LLMPipeline("owner/name")
    assert hub.weights_downloaded() == []
    assert answer("owner/name", tokenizer=relume.Tokenizer(tiny_llama)) == answer(tiny_llama)


@pytest.mark.parametrize(("options", "message"), [({"max_context": 10**6}, "max_c"), ({"quantize": "q4_0"}, "already")])
def test_options_that_the_model_would_refuse_cost_no_weights(hub, tmp_path, options, message):
    hub.push("owner/name", {"m.gguf": tiny_model().save_gguf(tmp_path / "m.gguf", "Q8_0")})
    with pytest.raises(ConfigError, match=message):
        LLMPipeline("owner/name", **options)
    assert hub.downloads == []


def test_a_refresh_to_a_model_that_cannot_run_keeps_the_old_one(hub, tmp_path, tiny_llama_gguf):
    hub.push("owner/name", {"m.gguf": tiny_llama_gguf})
    old = answer("owner/name")
    hub.push("owner/name", {"m.gguf": tiny_llama_gguf.read_bytes()[:-100]})
    with pytest.raises(ModelError, match="cut off"):
        answer("owner/name", refresh=True)
    assert answer("owner/name") == old
    hub.push("owner/name", {"m.gguf": (newer := tiny_model(seed=1).save_gguf(tmp_path / "newer.gguf"))})
    assert answer("owner/name", refresh=True) == answer(newer) != old


def test_one_of_a_repositorys_towers_is_downloaded_if_it_fits(hub, tmp_path):
    def scores(model):
        return VLMPipeline(model).generate("Hm?", images=[picture()], max_new_tokens=2, logprobs=1).scores

    model, tower = tiny_vlm("llava").save_gguf(tmp_path / "llava")
    hub.push(
        "owner/name", {"Q8_0/m-Q8_0.gguf": model} | {f"mmproj-{each}.gguf": tower for each in ("BF16", "F16", "F32")}
    )
    assert scores("owner/name:Q8_0") == scores(model)
    assert hub.downloads == ["Q8_0/m-Q8_0.gguf", "mmproj-F16.gguf"]
    narrow = tiny_model(hidden_size=32).save_gguf(tmp_path / "narrow.gguf")
    with pytest.raises(ModelError, match="does not fit"):
        VLMPipeline(narrow, mmproj="owner/name:mmproj-F32.gguf")
    hub.go_offline()
    assert scores("owner/name:Q8_0") == scores(model)
    assert len(hub.downloads) == 2
