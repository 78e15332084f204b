import json
import os
import shutil
import time

import pytest
from safetensors.numpy import save_file

from relume.loading import convert, loader
from relume.loading import model as load_module
from relume.loading.store import digests
from relume.types.errors import ModelError
from tests.support.loading import entry_folders, load, logit_bits
from tests.support.tiny_models import tiny_model


@pytest.fixture(params=["young files", "indexed files"], autouse=True)
def file_age(request, monkeypatch):
    if request.param == "indexed files":
        monkeypatch.setattr(digests, "TIME_STEP_NS", -(10**9))


def overwrite_unseen(path, content):
    """Keep the file's inode, size and modification time."""
    before = path.stat()
    assert len(content) == before.st_size
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.write(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(tmp_path, tiny_llama_gguf):
    return shutil.copy(tiny_llama_gguf, tmp_path / "model.gguf")


@pytest.fixture
def other(tmp_path):
    return tiny_model("llama", seed=1).save_gguf(tmp_path / "other.gguf").read_bytes()


def test_other_weights_under_the_same_name_size_and_time(tmp_path, model, other):
    old = logit_bits(load(model, tmp_path))
    overwrite_unseen(model, other)
    assert logit_bits(load(model, tmp_path)) == logit_bits(load(other)) != old


def test_a_link_that_now_leads_elsewhere(tmp_path, model, other):
    link = tmp_path / "link.gguf"
    for target in (model, tmp_path / "other.gguf"):
        link.unlink(missing_ok=True)
        link.symlink_to(target)
        assert logit_bits(load(link, tmp_path)) == logit_bits(load(target))


def test_a_renamed_or_copied_model_or_its_bytes_hit(tmp_path, model):
    load(model, tmp_path)
    renamed = model.rename(tmp_path / "new name.gguf")
    for same in (renamed, shutil.copy(renamed, tmp_path / "copy"), renamed.read_bytes()):
        assert load(same, tmp_path).report.cache == "hit"
    assert load(renamed, tmp_path).name == "new name.gguf"


def test_a_changed_shard(tmp_path, tiny_llama):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    tensors = tiny_model("llama").tensors
    head = tensors.pop("lm_head.weight")
    first, second = (f"model-0000{index}-of-00002.safetensors" for index in (1, 2))
    index = {"weight_map": dict.fromkeys(tensors, first) | {"lm_head.weight": second}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    save_file(tensors, folder / first)
    save_file({"lm_head.weight": head}, folder / second)
    old = logit_bits(load(folder, tmp_path))
    save_file({"lm_head.weight": -head}, tmp_path / "negated")
    overwrite_unseen(folder / second, (tmp_path / "negated").read_bytes())
    assert logit_bits(load(folder, tmp_path)) == logit_bits(load(folder)) != old


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
)
def test_a_changed_or_added_file(tmp_path, tiny_llama, name):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    load(folder, tmp_path)
    (folder / name).write_bytes((folder / name).read_bytes() + b" " if (folder / name).exists() else b"{}")
    assert [load(folder, tmp_path).report.cache for _ in range(2)] == ["miss", "hit"]


def test_each_option_and_version_has_its_own_entry(tmp_path, model, monkeypatch):
    loaded = load(model, tmp_path)
    load(model, tmp_path, quantize="q8_0"), load(model, tmp_path, quantize="q4_0")
    monkeypatch.setattr(loader, "CONVERTER_VERSION", -1)
    load(model, tmp_path)
    monkeypatch.setattr(load_module, "SPEC_VERSION", -1)
    load(model, tmp_path)
    monkeypatch.setattr(loaded.backend, "layout", "another")
    monkeypatch.setattr("relume.loading.options.open_backend", lambda *_: loaded.backend)
    load(model, tmp_path)
    assert len(entry_folders(tmp_path)) == 6


def change_while_converting(monkeypatch, change):
    cut = convert.cut
    monkeypatch.setattr(convert, "cut", lambda *arguments: change() or cut(*arguments))


@pytest.mark.parametrize("cached", [False, True])
def test_a_model_that_changes_while_it_is_converted(tmp_path, model, other, monkeypatch, cached):
    change_while_converting(monkeypatch, lambda: overwrite_unseen(model, other))
    with pytest.raises(ModelError, match="changed while"):
        load(model, tmp_path if cached else None)
    assert not entry_folders(tmp_path)


def test_such_a_change_within_one_tick_of_the_clock(tmp_path, model, other, monkeypatch):
    frozen = digests.Identity(0, 0, time.time_ns() + 10**12, 0)
    change_while_converting(monkeypatch, lambda: overwrite_unseen(model, other))
    monkeypatch.setattr(digests.Identity, "of", lambda file: frozen)
    with pytest.raises(ModelError, match="changed while"):
        load(model, tmp_path)
    assert not entry_folders(tmp_path)
