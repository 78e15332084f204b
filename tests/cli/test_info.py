import pytest

from relume.backends.caches import KVGroup, StateGroup
from relume.backends.devices import open_backend
from relume.cli.main import main
from relume.formats.rows import SourceRows
from relume.loading.options import format_size
from tests.support.loading import entry_folders, load
from tests.support.tiny_models import tiny_model
from tests.support.tiny_vlms import tiny_vlm

# Keys and values of 3 layers and 2 heads of 16 take 3 * 2 * 68 bytes. A block of 32 tokens takes an odd count of pages.
TOKEN_BYTES = 5 * 4096 // 32


@pytest.fixture
def info(capsys):
    def info(*arguments):
        assert main(["info", *map(str, arguments)]) == 0
        lines = (line.partition(":") for line in capsys.readouterr().out.splitlines())
        return {label: value.strip() for label, _, value in lines}

    return info


def test_a_model_is_described_with_no_matrix_read(tmp_path, info, monkeypatch, private_cache_dir):
    model = tiny_model("mixtral", num_hidden_layers=3)
    monkeypatch.delattr(SourceRows, "read")
    facts = info(model.save_gguf(tmp_path / "model.gguf", "Q4_0"))
    assert facts["Architecture"].endswith("3 layers, width 64, 4 heads (2 for KV), 2 of 4 experts a token")
    assert facts["Parameters"] == f"{sum(tensor.size for tensor in model.tensors.values()):,}"
    assert facts["Tensor types"].startswith("Q4_0 99.")
    assert facts["KV cache"].startswith(f"{TOKEN_BYTES} B a token")
    assert facts["Device"] == open_backend().describe()
    assert not any(private_cache_dir.iterdir())


def test_the_memory_is_what_a_load_with_these_options_takes(tmp_path, info):
    model = tiny_model("llama", num_hidden_layers=3).save(tmp_path / "model")
    load(model, tmp_path, quantize="q4_0")
    size = (entry_folders(tmp_path)[0] / "weights.bin").stat().st_size
    facts = info(model, "--quantize", "q4_0", "--max-context", 100)
    assert facts["Weights"] == format_size(size)
    assert facts["Memory"].startswith(format_size(size + 100 * TOKEN_BYTES))


def test_a_window_bounds_what_its_layers_keep(tmp_path, info):
    model = tiny_model("gemma3_text", num_hidden_layers=6).save(tmp_path)
    facts = info(model)
    assert facts["Architecture"].endswith("5 with 4 heads (2 for KV) over 24 tokens, 1 with 4 heads (2 for KV)")
    assert facts["KV cache"].count("a token") == 2
    assert "a token for the last 24 tokens" in facts["KV cache"]
    assert "last" not in info(model, "--max-context", 24)["KV cache"]


def test_a_hybrid_has_a_state_beside_its_keys_and_values(tmp_path, info):
    facts = info(tiny_model("qwen3_5_moe_text").save(tmp_path), "--max-context", 64)
    assert facts["Architecture"].endswith(
        "4 with Gated DeltaNet of 6 heads, 1 with 4 heads (2 for KV), 3 of 6 experts a token and a shared one"
    )
    backend = open_backend()
    state = backend.block_bytes(StateGroup(4, (3 * 160, 6 * 16 * 16)), 32)
    assert facts["State"].startswith(f"{format_size(state)} a sequence")
    assert facts["KV cache"].startswith(f"{format_size(backend.block_bytes(KVGroup(1, 2, 64), 32) // 32)} a token,")


def test_a_file_that_is_no_model_gets_one_line(tmp_path, capsys):
    (tmp_path / "model.gguf").touch()
    assert main(["info", str(tmp_path / "model.gguf")]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert "model.gguf" in err


@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_a_hub_model_is_described_without_its_weights(hub, info, tmp_path, kind):
    if kind == "gguf":
        hub.push("owner/name", {"m.gguf": (model := tiny_model("qwen3_5_text").save_gguf(tmp_path / "m.gguf", "Q8_0"))})
    else:
        hub.push_folder("owner/name", model := tiny_vlm().save(tmp_path / "model"))
    facts = info("https://huggingface.co/owner/name")
    assert facts.pop("Files").endswith("B, not downloaded")
    assert facts == info(model) | {"Model": f"owner/name ({kind})"}
    assert (facts["Tokenizer"], hub.weights_downloaded()) == ("with a chat template", [])


def test_what_is_known_of_a_model_that_cannot_run_is_shown(hub, tiny_llama_gguf, relume_command):
    hub.push("owner/name", {"m.gguf": tiny_llama_gguf.read_bytes().replace(b"llama", b"lamia")})
    ran = relume_command("info", "owner/name")
    assert (ran.status, ran.out.splitlines()[-1], hub.downloads) == (1, "Architecture: lamia", [])
    assert "does not run the 'lamia' architecture" in ran.err


def test_the_tower_that_would_come_with_a_gguf_is_named(hub, info, tmp_path):
    model, tower = tiny_vlm().save_gguf(tmp_path / "files")
    hub.push("owner/name", {"m.gguf": model, "mmproj-F32.gguf": tower, "mmproj-F16.gguf": tower})
    assert info("owner/name")["Vision tower"] == f"mmproj-F16.gguf, {format_size(tower.stat().st_size)}, not downloaded"
    assert hub.downloads == []


def test_the_precision_chooses_the_instruction_set(relume_command, tiny_llama, monkeypatch):
    monkeypatch.setenv("RELUME_ISA", "portable")
    assert "portable" in relume_command("info", tiny_llama, "--precision", "f32").out
    assert "has no products in bf16" in relume_command("info", tiny_llama, "--precision", "bf16").err
