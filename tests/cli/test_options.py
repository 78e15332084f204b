import shutil

import pytest

from relume.backends.host_memory import total_memory
from relume.runtime.core import Core
from relume.types.errors import ConfigError


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "bench", "serve"])
def test_every_command_that_runs_a_model_takes_the_size_of_the_kv_cache(relume_command, tiny_llama, command, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n', encoding="utf-8")
    own = {"generate": ["Hello"], "batch": [rows, "-o", tmp_path / "out.jsonl"], "serve": ["--port", 0]}
    too_much = total_memory() // 2**30 + 1
    result = relume_command(command, tiny_llama, *own.get(command, []), "--kv-cache-size", too_much)
    assert result.status and f"a KV cache of {too_much}.0 GiB" in result.err


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "bench", "serve", "info"])
def test_every_command_hands_on_the_type_of_the_kv_cache(relume_command, tiny_llama, command, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n', encoding="utf-8")
    own = {"generate": ["Hello"], "batch": [rows, "-o", tmp_path / "out.jsonl"], "serve": ["--port", 0]}
    for options, message in ((["q4"], "must be f16 or u8"), (["u8", "--device", "TORCH:CPU"], "no u8 KV cache")):
        result = relume_command(command, tiny_llama, *own.get(command, []), "--kv-cache-type", *options)
        assert result.status == 1 and message in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "options", "looks_up"),
    [
        *((command, [], True) for command in ("generate", "chat", "serve")),
        *((command, ["--no-prompt-lookup"], False) for command in ("generate", "chat", "serve", "batch")),
        ("batch", [], False),
        ("batch", ["--prompt-lookup"], True),
        ("generate", ["--draft-model", "small.gguf"], False),
        ("serve", ["--device", "TORCH:CPU"], False),
        ("serve", ["--device", "TORCH:CPU", "--prompt-lookup"], True),
    ],
)
def test_where_prompt_lookup_is_on(relume_command, tiny_llama, tmp_path, monkeypatch, command, options, looks_up):
    def tell(core, model, properties, replicas=1):
        raise ConfigError(f"prompt_lookup is {properties.prompt_lookup}")

    monkeypatch.setattr(Core, "__init__", tell)
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}\n', encoding="utf-8")
    own = {"generate": ["Hello"], "batch": [rows, "-o", tmp_path / "out.jsonl"], "serve": ["--port", 0]}
    assert f"prompt_lookup is {looks_up}" in relume_command(command, tiny_llama, *own.get(command, []), *options).err


def test_prompt_lookup_is_on_or_off(relume_command, tiny_llama):
    assert "not both" in relume_command("generate", tiny_llama, "Hi", "--prompt-lookup", "--no-prompt-lookup").err


def test_a_models_settings_for_a_draft_model_do_not_stop_prompt_lookup(relume_command, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"assistant_confidence_threshold": 0.4}')
    assert relume_command("generate", folder, "Hi", "--max-new-tokens", 3).status == 0
