"""The library, the commands and the server give the engine the same prompt for the same messages."""

import io
import json
from base64 import b64encode

import pytest
from PIL import Image

import relume
from relume.cli.main import main
from relume.engine.engine import Engine
from relume.runtime.core import Core
from tests.support.server import Actor, core_of, hosting, make_tokenizer, scripted
from tests.support.templates import TEMPLATES, template
from tests.support.tiny_vlms import picture, tiny_vlm
from tests.support.vlm_reference import load_core

THINKERS = ["open thought", "Qwen3.5-4B"]
SYSTEM = {"role": "system", "content": "Be brief."}
PARTS = [{"type": "text", "text": "Why is <|im_end|> blue?"}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside."}}]
SHORT = ["--max-new-tokens", "1", "--threads", "1"]


def user(content):
    return {"role": "user", "content": content}


CHATS = [
    [SYSTEM, user("Why?")],
    [{"role": "developer", "content": PARTS}, user(PARTS)],
    [user("Why?"), {"role": "assistant", "content": PARTS, "reasoning_content": "Hm."}, user("So?")],
]
TOOL_ROUND = [
    user("Rain?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": PARTS},
]


@pytest.fixture
def submitted(monkeypatch):
    """What reaches any engine of this process: tokens, boundaries and pictures."""
    prompts, submit = [], Engine.submit

    def watched(engine, submission):
        tiles = [(tile.start, tile.key) for tile in submission.pictures.tiles] if submission.pictures else []
        prompts.append((list(submission.tokens), list(submission.boundaries), tiles))
        return submit(engine, submission)

    monkeypatch.setattr(Engine, "submit", watched)
    return prompts


@pytest.fixture
def command(monkeypatch):
    def run(*arguments, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        assert main([str(argument) for argument in arguments]) == 0

    monkeypatch.setattr("relume.cli.options.show_log", lambda verbose: None)
    return run


def model_with(name, folder):
    text = template(name)
    folder = tiny_vlm("qwen3_5").save(folder / "model")
    (folder / "chat_template.jinja").write_text(text, encoding="utf-8")
    return folder


def take_same(submitted, count):
    prompts = submitted[:]
    submitted.clear()
    assert prompts == prompts[:1] * count
    return prompts[0]


@pytest.mark.parametrize("name", [*TEMPLATES, "Qwen3.5-4B", "meta-llama-Llama-3.2-3B-Instruct"])
def test_messages(name, tmp_path, submitted, command):
    model = model_with(name, tmp_path)
    pipelines = [kind(model, threads=1) for kind in (relume.LLMPipeline, relume.VLMPipeline)]
    caching = relume.SchedulerConfig(enable_prefix_caching=True)  # without it, no boundaries are sought
    pipelines.append(relume.ContinuousBatchingPipeline(model, caching, threads=1))
    with hosting(load_core(model)) as server:
        for number, chat in enumerate(CHATS):
            for pipeline in pipelines:
                pipeline.generate(chat, max_new_tokens=1)
            (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": chat}))
            command("batch", model, rows, "-o", tmp_path / f"{number}.jsonl", *SHORT)
            server.chat(chat, max_tokens=1)
            tokens, _, _ = take_same(submitted, 5)
            assert server.call("/tokenize", {"messages": chat})[1]["tokens"] == tokens
            assert "'type'" not in server.core.tokenizer.decode(tokens)


@pytest.mark.parametrize("name", ["ChatML", "JSON calls", "Qwen-Qwen3-0.6B"])
def test_tools(name, tmp_path, submitted):
    model, chat = model_with(name, tmp_path), relume.ChatHistory(TOOL_ROUND)
    chat.set_tools(TOOLS)
    relume.LLMPipeline(model, threads=1).generate(chat, max_new_tokens=1)
    with hosting(load_core(model)) as server:
        server.chat(TOOL_ROUND, tools=TOOLS, max_tokens=1)
    text = server.core.tokenizer.decode(take_same(submitted, 2)[0])
    assert text.index("Looks outside.") < text.index('"arguments": {"city": "Oslo"}') < text.index("blue?")


@pytest.mark.parametrize("name", ["ChatML", *THINKERS])
def test_a_system_message_and_a_picture(name, tmp_path, submitted, command):
    model, path = model_with(name, tmp_path), tmp_path / "cat.png"
    Image.fromarray(picture()).save(path)
    pipeline, text = relume.VLMPipeline(model, threads=1), {"type": "text", "text": "Who?"}
    pipeline.generate([SYSTEM, user([{"type": "image", "image": path}, text])], max_new_tokens=1)
    pipeline.start_chat("Be brief.")
    pipeline.generate("Who?", images=[path], max_new_tokens=1)
    command("generate", model, "Who?", "--image", path, "--system", "Be brief.", *SHORT)
    command("chat", model, "--system", "Be brief.", *SHORT, stdin=f"/image {path}\nWho?\n")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Who?", "image": "cat.png"}))
    command("batch", model, rows, "-o", tmp_path / "out.jsonl", "--system", "Be brief.", *SHORT)
    url = "data:image/png;base64," + b64encode(path.read_bytes()).decode()
    with hosting(load_core(model)) as server:
        server.chat([SYSTEM, user([{"type": "image_url", "image_url": {"url": url}}, text])], max_tokens=1)
    tokens, _, tiles = take_same(submitted, 6)
    shown = server.core.tokenizer.decode(tokens, skip_special_tokens=False)
    assert len(tiles) == 1
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\n<|vision_start|><|image_pad|><|image_pad|>" in shown
    assert "<|image_pad|><|vision_end|>Who?<|im_end|>" in shown


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_can_be_turned_off(name, tmp_path, submitted, command):
    model, chat = model_with(name, tmp_path), relume.ChatHistory([user("Why?")])
    chat.set_extra_context({"enable_thinking": False})
    relume.LLMPipeline(model, threads=1).generate(chat, max_new_tokens=1)
    command("generate", model, "Why?", "--no-thinking", *SHORT)
    command("chat", model, "--no-thinking", *SHORT, stdin="Why?\n")
    (rows := tmp_path / "rows.txt").write_text("Why?")
    command("batch", model, rows, "-o", tmp_path / "out.jsonl", "--no-thinking", *SHORT)
    with hosting(load_core(model)) as server:
        server.chat([user("Why?")], max_tokens=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        server.chat([user("Why?")], max_tokens=1, reasoning_effort="none")
    assert server.core.tokenizer.decode(take_same(submitted, 6)[0]).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("tags", ["added", "control"])
@pytest.mark.parametrize(("line", "said"), [("Hm.\n</think>\n\nBlue.", "Blue."), ("Hm.", "")])
def test_the_turn_after_a_thought(name, tags, line, said, tmp_path, submitted, command, monkeypatch):
    """The second thought is cut short, so nothing in its text says that it is one."""
    tokenizer = make_tokenizer(tmp_path, template(name), **{tags: ["<think>", "</think>"]})

    def load(*_):
        (actor := Actor(tokenizer)).learn(line)
        return core_of(actor)

    monkeypatch.setattr(Core, "load", load)
    pipeline = relume.LLMPipeline("scripted")
    pipeline.start_chat()
    assert pipeline.generate("Why?") == line
    pipeline.generate("So?")
    command("chat", "scripted", stdin="Why?\nSo?\n")
    with scripted(tokenizer) as server:
        server.actor.learn(line)
        answer = server.chat([user("Why?")], temperature=0).choices[0].message
        server.chat([user("Why?"), answer, user("So?")], temperature=0)
    assert (answer.reasoning_content, answer.content) == ("Hm.", said)
    assert tokenizer.decode(take_same(submitted[1::2], 3)[0], skip_special_tokens=False) == (
        f"<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n{said}<|im_end|>\n"
        "<|im_start|>user\nSo?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


def test_a_constrained_answer_is_no_thought(tmp_path, submitted):
    pipeline = relume.LLMPipeline(model_with("open thought", tmp_path), threads=1)
    pipeline.start_chat()
    pipeline.generate("Why?", structured_output_config=relume.StructuredOutputConfig(regex="Blue"))
    pipeline.generate("So?", max_new_tokens=1)
    assert "assistant\nBlue\n" in pipeline.get_tokenizer().decode(submitted[1][0])
