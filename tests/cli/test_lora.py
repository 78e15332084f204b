"""--lora in the commands, and named adapters in the server."""

import pytest

import relume
from tests.support.adapters import random_modules, save_peft
from tests.support.server import HELLO, serving
from tests.support.tiny_models import tiny_model


@pytest.fixture
def files(tmp_path):
    model = tiny_model()
    adapters = (save_peft(tmp_path / str(seed), random_modules(model, seed)) for seed in (1, 2))
    return model.save(tmp_path / "base"), *adapters


def answer(model, *weighted):
    adapters = relume.AdapterConfig([(relume.Adapter(path), weight) for path, weight in weighted])
    return relume.LLMPipeline(model).generate(relume.ChatHistory(HELLO), max_new_tokens=8, adapters=adapters).texts[0]


def test_generate_applies_weighted_adapters(files, relume_command):
    model, first, second = files
    flags = "--no-cache", "--max-new-tokens", 8, "--lora", first, "--lora", f"{second}:-0.5"
    out = relume_command("generate", model, HELLO[0]["content"], *flags).out
    assert out.strip() == answer(model, (first, 1), (second, -0.5)).strip() != answer(model, (first, 1)).strip()


def test_a_batch_goes_on_only_with_the_same_adapters(files, relume_command, tmp_path):
    model, first, second = files
    (source := tmp_path / "in.txt").write_text("Hello\n")
    command = "batch", model, source, "-o", tmp_path / "out.jsonl", "--no-cache", "--max-new-tokens", 2, "--lora"
    statuses = [relume_command(*command, adapter).status for adapter in (first, first, second, f"{first}:2")]
    assert [bool(status) for status in statuses] == [False, False, True, True]


def test_mistakes_in_named_adapters_show_at_the_start(files, relume_command, tmp_path):
    model, first, _ = files
    other = save_peft(tmp_path / "other", random_modules(tiny_model(hidden_size=128)))
    for value, message in [(first, "NAME=ADAPTER"), (f"Base={first}", "two models"), (f"x={other}", "another model")]:
        assert message in relume_command("serve", model, "--port", 0, "--no-cache", "--lora-model", value).err


def test_named_adapters_are_models_in_every_api(files):
    model, first, second = files
    expected = {"base": answer(model), "one": answer(model, (first, 1)), "two": answer(model, (second, 0.5))}
    assert len(set(expected.values())) == 3
    with serving(model, "--lora-model", f"one={first}", "--lora-model", f"two={second}:0.5") as server:
        listed = [(each["id"], each["parent"], each["loaded"]) for each in server.call("/v1/models")[1]["data"]]
        assert listed == [("base", None, True), ("one", "base", True), ("two", "base", True)]
        assert [each["name"] for each in server.call("/api/tags")[1]["models"]] == [f"{n}:latest" for n in expected]
        for name, text in expected.items():
            body = {"model": name, "temperature": 0}
            chat = server.call("/v1/chat/completions", body | {"messages": HELLO, "max_tokens": 8})[1]
            message = server.call("/v1/messages", body | {"messages": HELLO, "max_tokens": 8})[1]
            response = server.call("/v1/responses", body | {"input": HELLO, "max_output_tokens": 8})[1]
            options = {"temperature": 0, "num_predict": 8, "repeat_penalty": 1}
            reply = server.call("/api/chat", {"model": name, "messages": HELLO, "stream": False, "options": options})[1]
            texts = [each["message"]["content"] for each in (chat["choices"][0], reply)]
            texts += [each["content"][0]["text"] for each in (message, response["output"][0])]
            assert {each.strip() for each in texts} == {text.strip()}
            assert chat["model"] == message["model"] == response["model"] == reply["model"].split(":")[0] == name
        assert server.call("/v1/chat/completions", {"model": "ome", "messages": HELLO})[0] == 404
