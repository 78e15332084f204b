from relume.formats.tensors import TensorType
from relume.models.families import GGUF_FAMILIES, HF_FAMILIES
from relume.sources.resolve import resolve


def test_what_runs_is_read_from_the_tables(hub, relume_command, monkeypatch):
    monkeypatch.setitem(HF_FAMILIES, "newest-family", None)
    words = set(relume_command("models").out.replace(",", " ").split())
    assert {*HF_FAMILIES, *GGUF_FAMILIES, *TensorType.__members__, "gguf", "safetensors", "smolvlm", "FP8"} <= words


def test_an_export_whose_text_model_runs_is_listed(hub, relume_command):
    exports = relume_command("models").out.partition("OpenVINO exports:")[2].partition("with pictures")[0]
    assert {"llama", "mistral3"} <= set(exports.replace(",", " ").split())


def test_every_listed_name_runs_offline(hub, relume_command, tmp_path, tiny_llama, tiny_llama_gguf, monkeypatch):
    monkeypatch.setattr("relume.loading.store.digests.TIME_STEP_NS", 0)  # the index skips files that are this new
    files = ("m-Q4_0.gguf", "m-UD-Q4_0.gguf", "m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "mmproj-F16.gguf")
    content = tiny_llama_gguf.read_bytes()
    hub.push("owner/many", {name: content + name.encode() for name in files})
    for name in files[1:]:
        resolve(f"owner/many:{name}")
        hub.push("owner/many", {"README.md": name.encode()})
    hub.push("owner/many", {"plain.gguf": content}, "trial")
    hub.push_folder("owner/folder", tiny_llama)
    hub.push_folder("owner/unfinished", tiny_llama)
    hub.push("owner/strange", {"m.gguf": content.replace(b"llama", b"lamia")})
    for name in ("owner/many@trial", "owner/folder", "owner/strange"):
        resolve(name)
    resolve("owner/unfinished", weights=False)
    kept, gone = tmp_path / "my model.gguf", tmp_path / "gone.gguf"
    for file in (kept, gone):
        file.write_bytes(content + file.name.encode())
        assert relume_command("generate", file.name, "Hi", "--max-new-tokens", 1).status == 0
    gone.unlink()
    relume_command("generate", tiny_llama, "Hi", "--max-new-tokens", 1)

    hub.requests.clear()
    names = relume_command("models", "--names").out.splitlines()
    assert names[:4] == ["owner/folder", "owner/many:Q8_0", "owner/many:UD-Q4_0", "owner/many@trial:plain.gguf"]
    assert names[4:] == [str(kept), str(tiny_llama)]
    table = relume_command("models").out
    assert (f"llama  '{kept}'\n" in table, table.endswith(": 3.\n")) == (True, True)
    assert [relume_command("info", name).status for name in names] == [0] * len(names)
    assert hub.requests == []
