"""The choice of the KV cache's precision reaches the back end, from wherever it is made."""

from types import SimpleNamespace

import pytest

import relume
from relume import ConfigError, LLMPipeline, SchedulerConfig
from relume.backends.caches import StateGroup
from relume.backends.cpu.backend import CpuBackend
from relume.cli.main import main
from tests.support.accelerators import DEVICE
from tests.support.tiny_models import tiny_model

# Two layers of two heads of 16, for 256 tokens at 68 or 40 bytes each, in an odd count of pages.
BLOCK_BYTES = {"f16": 17 * 4096, "u8": 11 * 4096}


def openvino_type(name):
    return SimpleNamespace(get_type_name=lambda: name)


@pytest.fixture
def groups(monkeypatch):
    """Those that the back end is asked to store."""
    if DEVICE != "CPU":
        pytest.skip("only the CPU back end has a choice of precision")
    asked, cache = [], CpuBackend.cache

    def recording_cache(backend, group, blocks, block_size):
        asked.append(group)
        return cache(backend, group, blocks, block_size)

    monkeypatch.setattr(CpuBackend, "cache", recording_cache)
    return asked


@pytest.mark.parametrize(
    ("properties", "precision"),
    [
        ({}, "f16"),
        ({"KV_CACHE_PRECISION": "u8"}, "u8"),
        ({"kv_cache_type": "U8"}, "u8"),
        ({"KV_CACHE_PRECISION": "FP16"}, "f16"),
        ({"config": {"KV_CACHE_PRECISION": openvino_type("u8")}}, "u8"),
        ({"DEVICE_PROPERTIES": {"CPU": {"KV_CACHE_PRECISION": "u8"}}}, "u8"),
        ({"KV_CACHE_PRECISION": "f16", "config": {"KV_CACHE_PRECISION": "f16"}}, "f16"),
        ({"KV_CACHE_PRECISION": "u8", "vision_encoder_properties": {"KV_CACHE_PRECISION": "f16"}}, "u8"),
    ],
)
def test_the_property_sets_the_groups_and_their_price(tiny_llama, groups, properties, precision):
    pipe = LLMPipeline(tiny_llama, scheduler_config=SchedulerConfig(num_kv_blocks=8, block_size=256), **properties)
    assert [group.precision for group in groups] == [precision]
    assert pipe.get_metrics().cache_size_in_bytes == 8 * BLOCK_BYTES[precision]


@pytest.mark.parametrize(("own", "expected"), [({}, ["u8", "u8"]), ({"KV_CACHE_PRECISION": "f16"}, ["u8", "f16"])])
def test_a_draft_model_follows_unless_it_has_its_own(tiny_llama, groups, own, expected):
    LLMPipeline(tiny_llama, KV_CACHE_PRECISION="u8", draft_model=relume.draft_model(tiny_llama, **own))
    assert [group.precision for group in groups] == expected


@pytest.mark.parametrize(("family", "expected"), [("gemma2", ["u8", "u8"]), ("qwen3_5_text", ["state", "u8"])])
def test_windows_follow_and_states_do_not(tmp_path, groups, family, expected):
    LLMPipeline(tiny_model(family).save(tmp_path), KV_CACHE_PRECISION="u8")
    assert ["state" if isinstance(group, StateGroup) else group.precision for group in groups] == expected


def test_both_precisions_share_the_model_caches_entry(tiny_llama, tmp_path, groups):
    pipes = [LLMPipeline(tiny_llama, cache_dir=tmp_path, kv_cache_type=each) for each in ("f16", "u8")]
    assert [pipe.get_metrics().load_report.cache for pipe in pipes] == ["miss", "hit"]


def test_info_shows_the_price(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("relume.cli.info.show_log", lambda verbose: None)  # its handler would outlive the test
    options = "--kv-cache-type", "u8", "--device", "AUTO"  # the CPU back end, whichever device is under test
    assert main(["info", str(tiny_model(num_hidden_layers=8).save(tmp_path)), *options]) == 0
    assert f"{8 * 2 * 40} B a token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"KV_CACHE_PRECISION": "f32"}, "must be f16 or u8, not 'f32'"),
        ({"KV_CACHE_PRECISION": openvino_type("u4")}, "must be f16 or u8, not 'u4'"),
        ({"KV_CACHE_PRECISION": 8}, "must be f16 or u8, not 8"),
        ({"KV_CACHE_PRECISION": "u8", "kv_cache_type": "f16"}, "given twice"),
        ({"vision_encoder_properties": {"KV_CACHE_PRECISION": "u8"}}, "tower has no KV cache"),
        ({"KV_CACHE_PRECISION": "u8", "device": "TORCH:CPU"}, "PyTorch devices have no u8 KV cache"),
    ],
)
def test_a_refusal_comes_before_the_model_is_looked_for(properties, message):
    with pytest.raises(ConfigError, match=message):
        LLMPipeline("absent.gguf", **properties)
