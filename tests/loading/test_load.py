import json
import logging
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest

from relume import LLMPipeline
from relume.loading import memory
from relume.loading.generation_defaults import read_generation_defaults
from relume.sources.resolve import Source
from relume.types.errors import ConfigError, ModelError
from tests.support.loading import entry_folders, load, logit_bits, warnings_in
from tests.support.tiny_models import tiny_model
from tests.support.tiny_tokenizer import EOS_ID


@pytest.mark.parametrize("quantize", [None, "q4_0"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt2"])
def test_cached_and_fresh_logits_are_the_same_bits(tmp_path, family, quantize):
    model = tiny_model(family).save(tmp_path / "model", np.float16)
    loads = [load(model, cache, quantize=quantize) for cache in (None, tmp_path / "cache", tmp_path / "cache")]
    assert [loaded.report.cache for loaded in loads] == ["off", "miss", "hit"]
    assert len({logit_bits(loaded) for loaded in loads}) == 1
    for loaded in loads[1:]:
        assert loaded.decoder.config == loads[0].decoder.config
        assert loaded.generation_defaults == loads[0].generation_defaults
        assert loaded.tokenizer.definition == loads[0].tokenizer.definition
        assert loaded.tokenizer.chat_template == loads[0].tokenizer.chat_template


def test_nothing_is_written_outside_the_cache(tmp_path, tiny_llama, monkeypatch):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    before = set(tmp_path.rglob("*"))
    load(model), load(model, "")
    assert set(tmp_path.rglob("*")) == before
    load(model, "~/my caché")
    shutil.rmtree(tmp_path / "my caché")
    assert set(tmp_path.rglob("*")) == before


def test_stages_are_reported_and_logged(tmp_path, tiny_llama, caplog):
    caplog.set_level(logging.INFO, "relume")
    cold, warm = (load(tiny_llama, tmp_path).report for _ in range(2))
    assert [stage for stage, time in cold.stages.items() if time] == ["read", "convert", "write", "map", "tokenizer"]
    assert [stage for stage, time in warm.stages.items() if time] == ["read", "map", "tokenizer"]
    assert sum(cold.stages.values()) <= cold.total
    wrote, missed, hit = caplog.messages
    assert str(entry_folders(tmp_path)[0]) in wrote
    assert "cache miss; read" in missed
    assert "cache hit; read" in hit


def test_the_progress_bar_goes_to_stderr_with_the_name_as_it_is(tmp_path, tiny_llama_gguf, capsys):
    model = shutil.copy(tiny_llama_gguf, tmp_path / "[bold]{x}.gguf")
    load(model)
    assert capsys.readouterr() == ("", "")
    load(model, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "Converting [bold]{x}.gguf" in err


def test_a_warm_start_parses_no_header_and_imports_nothing_heavy(tmp_path, tiny_llama_gguf):
    load(tiny_llama_gguf, tmp_path)
    script = """
import sys
from relume.loading.model import load_model
from relume.loading.options import LoadOptions
from relume.sources.resolve import Source
del Source.open, Source.read_metadata
print(load_model(sys.argv[1], LoadOptions(cache_dir=sys.argv[2], progress=True)).report.cache, *sys.modules)
"""
    command = [sys.executable, "-c", script, tiny_llama_gguf, tmp_path]
    cache, *modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert cache == "hit"
    heavy = {"huggingface_hub", "filelock", "concurrent.futures", "rich", "jinja2", "PIL", "relume.models.families"}
    assert not (heavy | {"relume.formats.rows", "relume.text.from_gguf"}) & set(modules)


def test_max_context_is_checked_cold_and_warm_and_shares_the_entry(tmp_path, tiny_llama):
    for entries in (0, 1):
        with pytest.raises(ConfigError, match=r"2049.*2048"):
            load(tiny_llama, tmp_path, max_context=2049)
        assert len(entry_folders(tmp_path)) == entries
        assert load(tiny_llama, tmp_path).decoder.context_length == 2048
    short = load(tiny_llama, tmp_path, max_context=100)
    assert (short.report.cache, short.decoder.context_length) == ("hit", 100)


def test_a_given_tokenizer_stands_in_for_one_that_cannot_be_read(tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "tokenizer.json").unlink()
    tokenizer = load(tiny_llama).tokenizer
    for cache in ("miss", "hit"):
        loaded = load(model, tmp_path / "cache", tokenizer)
        assert (loaded.report.cache, loaded.tokenizer) == (cache, tokenizer)
    with pytest.raises(ModelError, match="tokenizer"):
        load(model, tmp_path / "cache")


def test_a_model_larger_than_memory_is_warned_of_with_both_sizes(tmp_path, tiny_llama, monkeypatch, caplog):
    monkeypatch.setattr(memory, "total_memory", lambda: 100_000)
    for cache in (None, tmp_path, tmp_path):
        load(tiny_llama, cache)
    size = (entry_folders(tmp_path)[0] / "weights.bin").stat().st_size
    assert [f"{size / 1000:.1f} kB" in text and "100.0 kB" in text for text in warnings_in(caplog)] == [True] * 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_generation_defaults_come_from_the_models_file(tmp_path, tiny_llama, encoding):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    settings = {"do_sample": True, "temperature": 0.6, "top_k": None, "eos_token_id": [9, 7]}
    (model / "generation_config.json").write_text(json.dumps(settings), encoding=encoding)
    defaults = load(model).generation_defaults
    stops = defaults.pop("eos_token_id")
    assert defaults == {"do_sample": True, "temperature": 0.6}
    assert stops[:2] == [9, 7]
    assert stops.count(EOS_ID) == 1


@pytest.mark.parametrize(
    "settings",
    [{"eos_token_id": [EOS_ID, 128009]}, {"top_k": -1}, {"do_sample": True, "temperature": 0.0}],
)
def test_defaults_written_for_another_vocabulary_or_engine(tmp_path, tiny_llama, settings):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(settings))
    texts = [str(LLMPipeline(path, threads=1).generate("Hi", max_new_tokens=4)) for path in (model, tiny_llama)]
    assert texts[0] == texts[1]


def test_a_ggufs_sampling_keys_leave_it_greedy():
    keys = gguf.Keys.General
    metadata = {
        keys.SAMPLING_TEMP: float(np.float32(0.7)),
        keys.SAMPLING_TOP_K: -1,
        keys.SAMPLING_TOP_P: float(np.float32(0.95)),
        keys.SAMPLING_MIN_P: 0.0,
        keys.SAMPLING_PENALTY_REPEAT: float(np.float32(1.05)),
        gguf.Keys.Tokenizer.EOS_ID: 2,
    }
    expected = {"temperature": 0.7, "top_k": 0, "top_p": 0.95, "min_p": 0.0, "repetition_penalty": 1.05}
    assert read_generation_defaults(Source("model", "gguf", {}), metadata) == expected | {"eos_token_id": [2]}


def test_an_end_of_sequence_that_is_no_id_is_refused():
    source = Source("model", "safetensors", {"generation_config.json": b'{"eos_token_id": "</s>"}'})
    with pytest.raises(ModelError, match="eos_token_id"):
        read_generation_defaults(source, {})
