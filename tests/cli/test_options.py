import pytest

from relume.backends.host_memory import total_memory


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
