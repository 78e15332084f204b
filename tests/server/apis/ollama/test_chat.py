"""/api/chat through Ollama's own client."""

import io
import json
import threading

import numpy as np
import ollama
import pytest
from PIL import Image

import relume
from relume.server import limits
from tests.support.agents import ANSWER_TOKENS, SYSTEM_PROMPT, check_that_later_turns_compute_only_new_tokens
from tests.support.ollama_client import client_of, seen
from tests.support.server import HELLO, hosting, make_tokenizer, scripted
from tests.support.tiny_tokenizer import CHAT_TEMPLATE
from tests.support.tiny_vlms import tiny_vlm


def weather(city: str) -> str:
    """Looks outside.

    Args:
        city: Where to look.
    """
    return f"Rain in {city}."


def clock() -> str:
    """Tells the time."""
    return "Noon."


def calling(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def answer(server, line, messages=HELLO, **fields):
    """Thought, content, calls and reason, which must be the same whole and streamed."""
    server.actor.learn(line)
    client, views = client_of(server), []
    for pieces in ([client.chat("any", messages, **fields)], [*client.chat("any", messages, stream=True, **fields)]):
        assert [piece.done for piece in pieces] == [False] * (len(pieces) - 1) + [True]
        said = [piece.message for piece in pieces]
        calls = [(call.function.name, call.function.arguments) for each in said for call in each.tool_calls or ()]
        thought, content = "".join(each.thinking or "" for each in said), "".join(each.content for each in said)
        views.append((thought, content, calls, pieces[-1].done_reason))
    assert views[0] == views[1]
    return views[0]


def test_an_answer_ends_by_itself_or_at_a_limit(stage):
    assert answer(stage, "So blue. So far.") == ("", "So blue. So far.", [], "stop")
    assert answer(stage, "So blue. So far.", options={"stop": ["."]}) == ("", "So blue", [], "stop")
    first_two = stage.core.tokenizer.decode(stage.core.tokenizer.encode_ids("So blue. So far.")[:2])
    assert answer(stage, "So blue. So far.", options={"num_predict": 2}) == ("", first_two, [], "length")


def test_a_tool_round(stage):
    line = calling("weather", '{"city": "Oslo"}') + calling("clock", "{}")
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    assert answer(stage, line, tools=[weather, clock]) == ("", "", calls, "stop")
    assert "Where to look." in seen(stage)
    asked = client_of(stage).chat("any", HELLO, tools=[weather, clock]).message
    results = [  # not in the calls' order, and the client has dropped their ids
        {"role": "tool", "tool_name": "clock", "content": clock()},
        {"role": "tool", "content": weather(**asked.tool_calls[0].function.arguments)},
    ]
    assert answer(stage, "Wet.", [*HELLO, asked, *results], tools=[weather, clock]) == ("", "Wet.", [], "stop")
    assert "[c00010000]" + calling("weather", '{"city": "Oslo"}') + "[c00010001]" in seen(stage)
    assert "tool clock c00010001\nNoon." in seen(stage) and "tool weather c00010000\nRain in Oslo." in seen(stage)


def test_calls_have_ids_and_places_for_the_clients_that_use_them(stage):
    stage.actor.learn(calling("weather", '{"city": "Oslo"}') + calling("weather", '{"city": 0.5}'))
    tools = [{"type": "", "function": {"name": "weather", "parameters": {"type": "object", "properties": None}}}]
    asked = stage.call("/api/chat", {"messages": HELLO, "tools": tools, "stream": False})[1]["message"]
    first, second = asked["tool_calls"]
    assert first["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Oslo"}}
    assert second["function"] == {"index": 1, "name": "weather", "arguments": {"city": 0.5}}
    assert "null" not in seen(stage)
    stage.actor.learn("Wet.")
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": str(at)} for at, call in enumerate([second, first])
    ]
    assert stage.call("/api/chat", {"messages": [*HELLO, asked, *results], "tools": tools, "stream": False})[0] == 200
    assert f"tool weather {second['id']}\n0" in seen(stage) and f"tool weather {first['id']}\n1" in seen(stage)


def test_thinking(stage):
    assert answer(stage, "<think>Hm.</think>Yes.") == ("Hm.", "Yes.", [], "stop")
    for think in (True, "high"):
        assert answer(stage, "Hm.</think>Yes.", think=think) == ("Hm.", "Yes.", [], "stop")
    past = {"role": "assistant", "content": "Yes.", "thinking": "Hm."}
    assert answer(stage, "No.", [*HELLO, past, *HELLO], think=False) == ("", "No.", [], "stop")
    assert "<think>Hm.</think>Yes." in seen(stage) and seen(stage).endswith("<think></think>")


def test_a_level_of_thinking_goes_to_a_template_that_reads_it(tmp_path):
    with scripted(
        make_tokenizer(tmp_path, "Effort: {{ reasoning_effort }}{# <think></think> #}" + CHAT_TEMPLATE)
    ) as server:
        answer(server, "Yes.", think="low")
        assert seen(server).startswith("Effort: low")


def test_formats_are_enforced(stage):
    assert json.loads(answer(stage, '{"a": [1]} Done!', format="json", think=False)[1]) == {"a": [1]}
    assert answer(stage, "Hm.</think>No.", format={"const": {"ok": True}}, think=True)[:2] == ("Hm.", '{"ok": true}')
    assert answer(stage, "No.", format="")[1] == "No."


def test_a_final_assistant_message_is_continued(stage):
    assert answer(stage, " blue.", [*HELLO, {"role": "assistant", "content": "It is"}])[1] == " blue."
    assert seen(stage).endswith("assistant\nIt is")
    assert answer(stage, "Blue.", [*HELLO, {"role": "assistant", "content": ""}])[1] == "Blue."
    assert seen(stage).endswith("Hello there<|im_end|>\n<|im_start|>assistant\n")


def test_a_silent_stream_gets_lines_that_the_client_takes(stage, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    may_step, script = threading.Event(), stage.actor.script
    monkeypatch.setattr(stage.actor, "script", lambda tokens: may_step.wait(60) and script(tokens))
    stage.actor.learn("At last.")
    stream = client_of(stage).chat("any", HELLO, stream=True)
    try:
        waiting = next(piece for piece in stream if piece.model)
    finally:
        may_step.set()
    assert (waiting.message.content, waiting.done) == ("", False)
    assert "".join(piece.message.content for piece in stream) == "At last."


def test_a_failure_in_a_stream_reaches_the_client(tmp_path):
    with scripted(make_tokenizer(tmp_path)) as server:
        server.actor.learn("One two three")
        may_fail, script = threading.Event(), server.actor.script

        def failing(tokens):
            if server.actor.prompt and len(tokens) > len(server.actor.prompt) and may_fail.wait(60):
                raise RuntimeError("a fault")
            return script(tokens)

        server.actor.script = failing
        stream = client_of(server).chat("any", HELLO, stream=True)
        next(stream)
        may_fail.set()
        with pytest.raises(ollama.ResponseError, match="the model failed to run"):
            list(stream)


def png(seed):
    pixels, file = np.random.default_rng(seed).integers(0, 256, (40, 60, 3), np.uint8), io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def test_pictures_get_the_librarys_answers(tmp_path):
    model, options = tiny_vlm("idefics3").save(tmp_path / "model"), {"temperature": 0, "num_predict": 12}
    with relume.VLMPipeline(model, threads=1) as pipeline:
        expected = [pipeline.generate("What?", images=[png(seed)], max_new_tokens=12).texts[0] for seed in (0, 1)]
        assert expected[0] != expected[1]
        with hosting(pipeline._core, reads_pictures=True) as server:
            client = client_of(server)
            assert "vision" in client.show("any").capabilities
            chatted = client.chat("any", [{"role": "user", "content": "What?", "images": [png(0)]}], options=options)
            generated = client.generate("any", "What?", images=[png(1)], options=options)
            assert [chatted.message.content, generated.response] == expected and generated.context is None
            (path := tmp_path / "picture.png").write_bytes(png(0))
            status, body = server.call("/api/generate", {"prompt": "What?", "images": [str(path)]})
            assert status == 400 and "images[0] is not valid base64" in body["error"]


def test_an_agents_tenth_turn_computes_only_its_new_tokens(tmp_path):
    messages, options = [{"role": "system", "content": SYSTEM_PROMPT}], {"temperature": 0, "num_predict": ANSWER_TOKENS}

    def take_turn(server, question):  # not by the client, whose types have no place for the cached count
        messages.append({"role": "user", "content": question})
        body = server.call("/api/chat", {"messages": messages, "options": options, "stream": False})[1]
        messages.append(body["message"])
        return body["prompt_eval_count"], body["prompt_eval_cached_count"]

    check_that_later_turns_compute_only_new_tokens(tmp_path, take_turn)
