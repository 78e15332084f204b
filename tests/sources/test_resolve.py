import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from relume.sources.resolve import resolve
from relume.types.errors import ModelError
from tests.support.gguf_files import write_gguf

TENSORS = {name: np.full(8, index, np.float32) for index, name in enumerate("abc")}


def assert_holds_the_tensors(source):
    tensors = source.open().tensors
    assert {name: tensor.data.tobytes() for name, tensor in tensors.items()} == {
        name: values.tobytes() for name, values in TENSORS.items()
    }


def write_split(folder, **options):
    folder.mkdir(exist_ok=True)
    write_gguf(folder / "m.gguf", {"answer": 42}, TENSORS, split_max_tensors=1, **options)
    return sorted(folder.iterdir())


def write_sharded(folder):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    homes = {name: f"model-{number:05}-of-00003.safetensors" for number, name in enumerate(TENSORS, 1)}
    for name, home in homes.items():
        save_file({name: TENSORS[name]}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.parametrize("name", ["m.gguf", "M.GGUF", "sha256-0a1b", "modèle à moi [1].bin", "m-00001-of-00001.gguf"])
def test_a_gguf_may_have_any_name(tmp_path, name):
    source = resolve(str(write_gguf(tmp_path / name, tensors=TENSORS)))
    assert (source.name, source.kind, list(source.files)) == (name, "gguf", ["weights.0"])
    assert_holds_the_tensors(source)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_gguf_in_memory(tmp_path, kind):
    assert_holds_the_tensors(resolve(kind(write_gguf(tmp_path / "m", tensors=TENSORS).read_bytes())))


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_opens_by_any_shard_or_by_its_folder(tmp_path, small_first_shard):
    for path in [*write_split(tmp_path, small_first_shard=small_first_shard), tmp_path]:
        assert_holds_the_tensors(resolve(path))
        assert resolve(path).open().metadata["answer"] == 42


def test_a_split_opens_through_links(tmp_path):
    shards = write_split(tmp_path / "snapshot")
    for index, shard in enumerate(shards):
        shard.rename(tmp_path / f"blob{index}")
        shard.symlink_to(f"../blob{index}")
    for name in ("favourite.gguf", shards[1].name):
        (tmp_path / name).symlink_to(shards[1])
        assert_holds_the_tensors(resolve(tmp_path / name))
    assert_holds_the_tensors(resolve(shards[2]))


def test_faults_of_a_split(tmp_path):
    first, second, third = write_split(tmp_path)
    second.rename(tmp_path / "renamed")
    with pytest.raises(ModelError, match=r"lacks 1 of the model's 3 shards \('m-00002-of-00003.gguf'\)"):
        resolve(first)
    with pytest.raises(ModelError, match="is shard 2 of 3 of a split model"):
        resolve(tmp_path / "renamed").open()
    second.write_bytes(third.read_bytes())
    with pytest.raises(ModelError, match="named as shard 2 of 3 but holds shard 3"):
        resolve(first).open()


def test_a_folder_with_one_gguf_model(tmp_path):
    write_gguf(tmp_path / "m.gguf", tensors=TENSORS)
    for name in ("mmproj-m.gguf", "._m.gguf", "README.md", "config.json"):
        (tmp_path / name).touch()
    assert_holds_the_tensors(resolve(tmp_path))


@pytest.mark.parametrize("with_index", [True, False])
def test_sharded_safetensors(tmp_path, with_index):
    write_sharded(tmp_path)
    if with_index:
        save_file({"unlisted": np.ones(1, np.float32)}, tmp_path / "consolidated.safetensors")
    else:
        (tmp_path / "model.safetensors.index.json").unlink()
    source = resolve(tmp_path)
    assert list(source.files) == ["config.json", "weights.0", "weights.1", "weights.2"]
    assert_holds_the_tensors(source)
    assert (source.open().metadata, source.read_json("generation_config.json")) == ({"model_type": "llama"}, {})
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    with pytest.raises(ModelError, match=r"lacks 1 .*00003-of-00003"):
        resolve(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_sharded(folder)
    save_file(TENSORS, tmp_path / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    with pytest.raises(ModelError, match="lacks 1"):
        resolve(folder)


def test_json_as_windows_saves_it(tmp_path):
    write_sharded(tmp_path)
    (tmp_path / "config.json").write_bytes('{\r\n"name": "é"}\r\n'.encode("utf-8-sig"))
    assert resolve(tmp_path).read_json("config.json") == {"name": "é"}
    (tmp_path / "config.json").write_bytes("{}".encode("utf-16"))
    with pytest.raises(ModelError, match=r"config.json is not UTF-8"):
        resolve(tmp_path)


def quantised(config):
    return {"model.safetensors": "", "config.json": json.dumps(config)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no .gguf or .safetensors"),
        ({"a.gguf": "", "b.gguf": ""}, "several GGUF models .'a.gguf', 'b.gguf'"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "pickled"),
        ({"openvino_model.xml": "", "openvino_model.bin": ""}, "OpenVINO model but no config.json"),
        ({"config.json": "{}", "openvino_model.xml": ""}, "lacks .*openvino_model.bin"),
        ({"adapter_config.json": "{}", "adapter_model.safetensors": ""}, "an adapter"),
        ({"model.safetensors": ""}, "no config.json"),
        ({"model.safetensors": "", "config.json": "{"}, "config.json is not valid JSON"),
        (quantised([]), "not hold a JSON object"),
        (quantised({"quantization_config": {"quant_method": "gptq"}}), "GPTQ"),
        (quantised({"quantization_config": {"quant_method": "awq"}}), "AWQ"),
        (quantised({"quantization": {"bits": 4}}), "quantised for another engine"),
        ({"config.json": "{}", "a.safetensors": "", "b.safetensors": ""}, "no model.safetensors.index.json"),
        ({"config.json": "{}", "a.safetensors": "", "model.safetensors.index.json": "{}"}, "weight_map"),
    ],
)
def test_a_folder_that_cannot_be_used(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=message):
        resolve(tmp_path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/smoll.gguf", "did you mean models.smol.gguf"),
        ("elsewhere/smol.gguf", "does not exist; give a GGUF"),
        ("./models/absent", "does not exist"),
        ("~no-such-user/m", "does not exist"),
        ("models/dangling", "is a link to gone"),
        ("https://example.invalid/owner/name", "web address"),
        ("x" * 5000, "too long"),
        ("", "does not name a model"),
        ("a\0b", "does not name a model"),
        (None, "does not name a model"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_wrong_path_never_goes_to_the_hub(tmp_path, monkeypatch, model, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("relume.sources.resolve.resolve_hub", lambda *_: pytest.fail("asked the hub"))
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "smol.gguf").touch()
    (tmp_path / "models" / "dangling").symlink_to("gone")
    with pytest.raises(ModelError, match=message):
        resolve(model)


def test_a_downloaded_model_opens_without_the_hub_client(tmp_path, monkeypatch):
    root = tmp_path / "hub" / "models--owner--name"
    (root / "snapshots" / "abc").mkdir(parents=True)
    (root / "refs").mkdir()
    (root / "refs" / "main").write_text("abc")
    write_gguf(root / "snapshots" / "abc" / "m-Q4_0.gguf")
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    program = (
        "import sys; sys.modules['huggingface_hub'] = None\n"
        "from relume.sources.resolve import resolve; print(resolve('owner/name:Q4_0').name)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "owner/name:Q4_0\n"


def test_an_adapter_is_never_passed_over_in_silence(tmp_path, caplog):
    write_sharded(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "adapter_config.json").write_text("{}")
    save_file(TENSORS, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ModelError, match=r"PEFT adapter beside the weights.*--lora"):
        resolve(tmp_path)
    assert "tokenizer.json" in resolve(tmp_path, weights=False).files
    for file in tmp_path.glob("model*"):
        file.unlink()
    with pytest.raises(ModelError, match="is an adapter, not a whole model"):
        resolve(tmp_path)
    write_gguf(tmp_path / "merged.gguf", tensors=TENSORS)
    assert resolve(tmp_path).kind == "gguf"
    assert "adapter, which is not applied" in caplog.text


@pytest.mark.hub
def test_a_real_model():
    checkpoint = resolve("https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/tree/main").open()
    assert checkpoint.tensors["model.embed_tokens.weight"].shape == (49152, 576)
